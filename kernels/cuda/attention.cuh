// Attention for a few query rows. The rows of all the heads that share a KV head are packed into
// tensor-core tiles, so the cache is read once for them all.
//
// A team of blocks takes BLOCK_ROWS packed rows of one KV head, and splits its keys: blockIdx.x is
// the team and blockIdx.y the split. Within a block, warps divide the rows, each tile's keys, and
// the columns of wide values. Every size but the head's is a value, so one binary serves them all.
#pragma once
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

// This block's team. Packed rows count through (heads of the group, rows), and queries through
// (batch, heads, rows).
struct Team {
  int heads, rows, packed, teams, batch, head, first_row, first_query, own_rows;

  DEVICE Team(int heads, int kv_heads, int rows)
      : heads(heads), rows(rows), packed(heads / kv_heads * rows), teams(cdiv(packed, BLOCK_ROWS)),
        batch(blockIdx.x / teams / kv_heads), head(blockIdx.x / teams % kv_heads),
        first_row(blockIdx.x % teams * BLOCK_ROWS),
        first_query(blockIdx.x / teams * packed + first_row),
        own_rows(min(packed - first_row, BLOCK_ROWS)) {}
};

// A mask's kind is also the bytes in each of its items. Its strides are in items.
struct Mask {
  const char* first;
  int kind, batch, head, row, key;
};

struct Call {
  const Element* sinks;
  // This sequence's own.
  const int* bounds;
  Element* out;
  float* parts;
  int capacity;
  float scale;
  int window, flags;
  Mask mask;
};

// The kernel has begun to copy its queries to the start of shared memory. Its `Source` keeps the
// first BYTES there, and has:
//   fetch(tile, span, first)   asks for the keys and values of a tile
//   land(tile, span, first)    completes them, once their copies are done
//   prepare()                  finishes the queries, once the whole block has them
//   has_chores()               whether a block with no keys must prepare all the same
// Without JOINS, attention_join.cu follows.
template <class Source>
DEVICE void attend(Source& source, const Team& team, const Call& call) {
  char* const stages = shared_memory() + Source::BYTES;
  const int warp = threadIdx.x / 32, row_warp = warp % ROW_WARPS;
  const int key_warp = warp / ROW_WARPS % KEY_WARPS, value_warp = warp / (ROW_WARPS * KEY_WARPS);
  const int heads = team.heads, rows = team.rows, own_rows = team.own_rows;
  const int first_query = team.first_query;
  const int capacity = call.capacity, window = call.window, flags = call.flags;
  const Mask& mask = call.mask;
  float* parts = call.parts;
  commit_copies();

  // Bounds come from the device, and whatever they hold, no read may leave the cache.
  int start = 0, length = capacity, oldest = 0;
  if (flags & WITH_BOUNDS) {
    start = max(0, min(read_int(call.bounds), capacity));
    length = max(0, min(read_int(call.bounds + 1), capacity));
    oldest = max(0, min(read_int(call.bounds + 2), capacity));
  }
  start = max(start, length - rows - window + 1);
  const int count = max(length - start, 1), splits = gridDim.y;
  const int share = count <= UNSPLIT_KEYS ? count : max(16 * cdiv(count, 16 * splits), TILE);
  const int busy = flags & JOINS ? cdiv(count, share) : splits;
  if (blockIdx.y >= busy && !source.has_chores()) return wait_for_copies<0>();
  const int begin = start + blockIdx.y * share;
  const Span span = {begin, min(begin + share, length), oldest, capacity};

  const auto fetch = [&](int stage, int first) {
    if (first < span.end) source.fetch(stages + stage * STAGE_BYTES, span, first);
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage, begin + stage * TILE);

  // The teams' counters lie after the parts of every query row.
  const Offset query_floats = Offset(splits) * PART_FLOATS;
  const int all_queries = gridDim.x / team.teams * team.packed;
  Counter* counter = reinterpret_cast<Counter*>(parts + all_queries * query_floats) + blockIdx.x;
  const bool meets = flags & JOINS && busy > 1 && blockIdx.y < busy;
  if (meets && threadIdx.x == 0) open_counter(counter);

  Scoring scoring = {{}, call.scale * LOG2_E, mask.kind, mask.key * mask.kind};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int own = min(16 * row_warp + 8 * side + int(threadIdx.x % 32 / 4), own_rows - 1);
    const int row = (team.first_row + own) % rows, at = length - rows + row;
    const Offset in_mask = Offset(team.batch) * mask.batch + Offset(row) * mask.row +
                           Offset((first_query + own) / rows % heads) * mask.head;
    scoring.views[side] = {at - window + 1, min(at + (flags & CAUSAL ? 1 : window), span.end),
                           mask.first + in_mask * mask.kind};
  }

  wait_for_copies<STAGES>();
  __syncthreads();
  source.prepare();
  if (blockIdx.y >= busy) return;
  Queries queries(shared_memory() + 16 * row_warp * KEY_PITCH);
  Softmax softmax = {{MINUS_INFINITY, MINUS_INFINITY}};
  const int first_column = 16 * VALUE_STEPS * value_warp, own_key = key_warp * WARP_KEYS;
  for (int first = begin, stage = 0; first < span.end; first += TILE) {
    char *key_tile = stages + stage * STAGE_BYTES, *value_tile = key_tile + TILE * KEY_PITCH;
    if constexpr (!QUANTIZED) wait_for_copies<STAGES - 1>();
    source.land(key_tile, span, first);
    if constexpr (QUANTIZED) fetch(stage, first + TILE);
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
  const Output output = {call.out, flags & WITH_SINKS ? call.sinks : nullptr, heads, rows};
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
