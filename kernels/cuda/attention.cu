// Attention for a few query rows. The rows of all the heads that share a KV head are packed into
// tensor-core tiles, so the cache is read once for them all.
//
// A team of blocks takes BLOCK_ROWS packed rows of one KV head, and splits its keys: blockIdx.x is
// the team and blockIdx.y the split. Within a block, warps divide the rows, each tile's keys, and
// the columns of wide values. Every size but the head's is a value, so one binary serves them all.
#include "arrival.cuh"
#include "attention_softmax.cuh"

constexpr int BLOCK_ROWS = 16 * ROW_WARPS;
constexpr int QUERY_BYTES = BLOCK_ROWS * KEY_PITCH, STAGE_BYTES = TILE * (KEY_PITCH + VALUE_PITCH);
// One block reads this many keys in less time than a team takes to join its parts.
constexpr int UNSPLIT_KEYS = 256;
static_assert(!QUANTIZED || STAGES == 1, "registers hold one packed tile");

enum Flag { CAUSAL = 1, WITH_SINKS = 2, WITH_BOUNDS = 4, OWN_BOUNDS = 8, JOINS = 16 };

DEVICE int read_int(const int* from) {
  unsigned word;
  read_global<4, false>(&word, reinterpret_cast<const char*>(from));
  return word;
}

// An absent input is stood in for by any other. Without JOINS, attention_join.cu follows.
KERNEL(THREADS)
KERNEL_NAME(const char* q, CACHE_INPUTS(k), CACHE_INPUTS(v), const char* mask,
            const Element* sinks, const int* bounds, Element* out, float* parts, int heads,
            int kv_heads, int rows, int capacity, float scale, int window, int flags, int mask_kind,
            int mask_batch, int mask_head, int mask_row, int mask_key) {
  char* const stages = shared_memory() + QUERY_BYTES;
  const int warp = threadIdx.x / 32, row_warp = warp % ROW_WARPS;
  const int key_warp = warp / ROW_WARPS % KEY_WARPS, value_warp = warp / (ROW_WARPS * KEY_WARPS);
  const int packed = heads / kv_heads * rows, teams = cdiv(packed, BLOCK_ROWS);
  const int batch = blockIdx.x / teams / kv_heads, head = blockIdx.x / teams % kv_heads;
  const int first_row = blockIdx.x % teams * BLOCK_ROWS;
  const int first_query = blockIdx.x / teams * packed + first_row;
  const int own_rows = min(packed - first_row, BLOCK_ROWS);

  const Rows query_rows = {q + Offset(first_query) * HEAD_SIZE * 2, HEAD_SIZE * 2, 2};
  copy_rows<BLOCK_ROWS, HEAD_SIZE>(shared_memory(), query_rows, {0, own_rows, 0, BLOCK_ROWS}, 0);
  commit_copies();

  // Bounds come from the device, and whatever they hold, no read may leave the cache.
  int start = 0, length = capacity, oldest = 0;
  if (flags & WITH_BOUNDS) {
    bounds += flags & OWN_BOUNDS ? 3 * batch : 0;
    start = max(0, min(read_int(bounds), capacity));
    length = max(0, min(read_int(bounds + 1), capacity));
    oldest = max(0, min(read_int(bounds + 2), capacity));
  }
  start = max(start, length - rows - window + 1);
  const int count = max(length - start, 1), splits = gridDim.y;
  const int share = count <= UNSPLIT_KEYS ? count : max(16 * cdiv(count, 16 * splits), TILE);
  const int busy = flags & JOINS ? cdiv(count, share) : splits;
  if (blockIdx.y >= busy) return wait_for_copies<0>();
  const int begin = start + blockIdx.y * share;
  const Span span = {begin, min(begin + share, length), oldest, capacity};

  Cache<HEAD_SIZE> keys = CACHE_OF(k, HEAD_SIZE);
  Cache<VALUE_SIZE> values = CACHE_OF(v, VALUE_SIZE);
  const auto fetch = [&](int stage, int first) {
    if (first < span.end) {
      keys.fetch(stages + stage * STAGE_BYTES, span, first);
      values.fetch(stages + stage * STAGE_BYTES + TILE * KEY_PITCH, span, first);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage, begin + stage * TILE);

  // The teams' counters lie after the parts of every query row.
  const Offset query_floats = Offset(splits) * PART_FLOATS;
  Counter* counter = reinterpret_cast<Counter*>(parts + gridDim.x / teams * packed * query_floats);
  counter += blockIdx.x;
  const bool meets = flags & JOINS && busy > 1;
  if (meets && threadIdx.x == 0) open_counter(counter);

  Scoring scoring = {{}, scale * LOG2_E, mask_kind, mask_key * mask_kind};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int own = min(16 * row_warp + 8 * side + int(threadIdx.x % 32 / 4), own_rows - 1);
    const int row = (first_row + own) % rows, at = length - rows + row;
    const Offset in_mask = Offset(batch) * mask_batch + Offset(row) * mask_row +
                           Offset((first_query + own) / rows % heads) * mask_head;
    // A mask's kind is also the bytes in each of its items.
    scoring.views[side] = {at - window + 1, min(at + (flags & CAUSAL ? 1 : window), span.end),
                           mask + in_mask * mask_kind};
  }

  wait_for_copies<STAGES>();
  __syncthreads();
  Queries queries(shared_memory() + 16 * row_warp * KEY_PITCH);
  Softmax softmax = {{MINUS_INFINITY, MINUS_INFINITY}};
  const int first_column = 16 * VALUE_STEPS * value_warp, own_key = key_warp * WARP_KEYS;
  for (int first = begin, stage = 0; first < span.end; first += TILE) {
    char *key_tile = stages + stage * STAGE_BYTES, *value_tile = key_tile + TILE * KEY_PITCH;
    if constexpr (QUANTIZED) {
      keys.land(key_tile), values.land(value_tile);
      fetch(stage, first + TILE);
    } else {
      wait_for_copies<STAGES - 1>();
    }
    __syncthreads();
    if (16 * row_warp < own_rows && first + own_key < span.end) {
      float scores[WARP_KEYS / 8][4] = {};
      queries.multiply(scores, key_tile + own_key * KEY_PITCH);
      softmax.weigh(scores, scoring.apply(scores, span, first + own_key));
      softmax.add(scores, value_tile + own_key * VALUE_PITCH + 2 * first_column);
    }
    __syncthreads();
    if constexpr (!QUANTIZED) fetch(stage, first + STAGES * TILE);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  // The warps' parts take the place of the tiles, and are joined into the block's.
  float* const warp_parts = reinterpret_cast<float*>(stages);
  softmax.store(warp_parts + (key_warp * BLOCK_ROWS + 16 * row_warp) * PART_FLOATS, first_column);
  __syncthreads();
  const Output output = {out, flags & WITH_SINKS ? sinks : nullptr, heads, rows};
  parts += first_query * query_floats;
#pragma unroll 1
  for (int item = threadIdx.x; item < own_rows * QUADS; item += THREADS) {
    const int row = item / QUADS, quad = item % QUADS;
    Part part = Part::empty(), others[KEY_WARPS];
#pragma unroll
    for (int other = 0; other < KEY_WARPS; ++other) {
      const float* theirs = warp_parts + (other * BLOCK_ROWS + row) * PART_FLOATS;
      const float4 sums = reinterpret_cast<const float4*>(theirs)[quad];
      others[other] = {theirs[PART_SUMS], theirs[PART_SUMS + 1], sums};
    }
    part.absorb(others);
    if (flags & JOINS && !meets) {
      output.store(part, first_query + row, quad);
    } else {
      part.store(parts + row * query_floats + blockIdx.y * PART_FLOATS, quad);
    }
  }
  if (!meets) return;

  // Whichever block is last joins the parts, always in the order of their splits.
  bool& last = *reinterpret_cast<bool*>(shared_memory());
  __syncthreads();
  if (threadIdx.x == 0) last = arrives_last(counter, busy);
  __syncthreads();
  if (!last) return;
#pragma unroll 1
  for (int item = threadIdx.x; item < own_rows * QUADS; item += THREADS) {
    const int row = item / QUADS, quad = item % QUADS;
    const Part part = join_stored<1>(parts + row * query_floats, quad, 0, busy);
    output.store(part, first_query + row, quad);
  }
}
