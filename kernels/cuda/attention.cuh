// Attention that stores no scores. The rows of all the heads that share a KV head are packed into
// tensor-core tiles, so the cache is read once for them all.
//
// A team of blocks takes up to BLOCK_ROWS packed rows of one KV head, and splits its keys:
// blockIdx.x is the team and blockIdx.y the split. Within a block, warps divide the rows, each
// tile's keys, and the columns of wide values. A PROMPT has rows enough to fill the card, so its
// teams are single blocks, and each reads only the keys that its own rows can see.
//
// Over a short cache every instruction runs once, so the time is that of the code's length. Hence
// the head counts, the sinks and the kind of mask are constants.
#pragma once
#include "arrival.cuh"
#include "attention_softmax.cuh"
#if WGMMA
#include "attention_wgmma.cuh"
#else
#include "attention_mma.cuh"
#endif

constexpr int BLOCK_ROWS = 16 * ROW_WARPS, GROUP = HEADS / KV_HEADS;
constexpr int QUERY_BYTES = BLOCK_ROWS * KEY_PITCH, STAGE_BYTES = TILE * (KEY_PITCH + VALUE_PITCH);
// Packed tiles wait in registers, which hold one.
constexpr int TILES_AHEAD = QUANTIZED ? 1 : STAGES;
// A prompt's lone stage is refilled by halves, each while the other is multiplied. Wide heads then
// overlap their loads although two stages would not fit.
constexpr bool BY_HALVES = PROMPT && STAGES == 1 && !QUANTIZED;
// One block reads this many keys in less time than a team takes to join its parts.
constexpr int UNSPLIT_KEYS = HEAD_SIZE + VALUE_SIZE <= 128 ? 256 : 128, LEAST_SHARE = 32;
// The teams' counters come before their parts, each in a sector of its own.
constexpr int COUNTER_FLOATS = 8;

enum Flag { CAUSAL = 1, OWN_BOUNDS = 2, JOINS = 4 };

DEVICE int read_int(const int* from) {
  unsigned word;
  read_global<4, false>(&word, reinterpret_cast<const char*>(from));
  return word;
}

// This block's team. Packed rows count through (tokens, heads of the group), and `own` through
// those of the team.
struct Team {
  int rows, batch, head, first_row, own_rows;

  // In a step, 2^`bits` teams share each KV head.
  DEVICE Team(int tokens, int bits) : rows(MOST_ROWS == 1 ? 1 : tokens) {
    const int packed = GROUP * rows;
    unsigned pair = blockIdx.x >> bits;
    if constexpr (PROMPT) {
      // The last rows see the most keys, so they start first.
      const unsigned teams = cdiv(packed, BLOCK_ROWS), pairs = gridDim.x / teams;
      first_row = (teams - 1 - blockIdx.x / pairs) * BLOCK_ROWS, pair = blockIdx.x % pairs;
      own_rows = min(BLOCK_ROWS, packed - first_row);
    } else {
      const int team = blockIdx.x & (1 << bits) - 1;
      first_row = team * packed >> bits, own_rows = ((team + 1) * packed >> bits) - first_row;
    }
    batch = pair / KV_HEADS, head = pair % KV_HEADS;
  }

  DEVICE int token(unsigned own) const { return MOST_ROWS == 1 ? 0 : (first_row + own) / GROUP; }

  DEVICE int query_head(unsigned own) const { return head * GROUP + (first_row + own) % GROUP; }

  // The output is stored as (batch, tokens, heads), which is how a model goes on to read it.
  DEVICE int output_row(int own) const {
    return (batch * rows + token(own)) * HEADS + query_head(own);
  }
};

// A mask's strides are in items.
struct Mask {
  const char* first;
  int batch, head, row, key;
};

DEVICE Span read_span(const int* bounds, int capacity) {
  return {read_int(bounds), read_int(bounds + 1), read_int(bounds + 2), capacity};
}

struct Call {
  Span span;
  const Element* sinks;
  Element* out;
  float* parts;
  float scale;
  int window, flags;
  Mask mask;
};

// The keys for each split. A multiprocessor reads L2 at its own pace, so a short cache is spread
// too, but over no more blocks than can be joined at once.
DEVICE int share_of(unsigned count, unsigned splits) {
  const auto among = [&](unsigned blocks) { return int((count - 1) / 16 / blocks + 1) * 16; };
  if (count <= UNSPLIT_KEYS) return count;
  return max(among(splits), min(max(among(BATCH), LEAST_SHARE), TILE));
}

// Joins the parts that a block's warps left in shared memory, for four columns of one row.
DEVICE Part join_warps(const float* warp_parts, int row, int quad) {
  Part part = Part::empty(), others[KEY_WARPS];
#pragma unroll
  for (int other = 0; other < KEY_WARPS; ++other) {
    const float* theirs = warp_parts + (other * BLOCK_ROWS + row) * PART_FLOATS;
    const float2 weights = *reinterpret_cast<const float2*>(theirs + PART_SUMS);
    others[other] = {weights.x, weights.y, reinterpret_cast<const float4*>(theirs)[quad]};
  }
  part.absorb(others);
  return part;
}

// The kernel has begun to copy its queries to the start of shared memory. Its `Source` keeps the
// first BYTES there, and has:
//   fetch(tile, span, first)   asks for the keys and values of a tile
//   land(tile, span, first)    completes them, once their copies are done
//   keys, values               if BY_HALVES, the two that `fetch` asks
//   prepare()                  finishes the queries, once the whole block has them
// Without JOINS, attention_join.cu follows.
template <class Source>
DEVICE void attend(Source& source, const Team& team, const Call& call) {
  char* const stages = shared_memory() + TILE_ALIGNMENT * cdiv(Source::BYTES, TILE_ALIGNMENT);
  const int warp = warp_index(), row_warp = warp % ROW_WARPS;
  const int key_warp = warp / ROW_WARPS % KEY_WARPS, value_warp = warp / (ROW_WARPS * KEY_WARPS);
  const int own_rows = team.own_rows, window = call.window, splits = gridDim.y;
  const bool joins = call.flags & JOINS;
  commit_copies();

  // Bounds come from the device, and whatever they hold, no read may leave the cache.
  Span span = call.span;
  const auto held = [&](int bound) { return max(0, min(bound, span.capacity)); };
  span.end = held(span.end), span.oldest = held(span.oldest);
  const int length = span.end, first_own = length - team.rows + (PROMPT ? team.token(0) : 0);
  span.begin = max(held(span.begin), first_own - window + 1);
  if (PROMPT && call.flags & CAUSAL) span.end = length - team.rows + team.token(own_rows - 1) + 1;
  const int count = max(span.end - span.begin, 1), share = share_of(count, splits);
  const int begin = span.begin + blockIdx.y * share;
  span.end = min(begin + share, span.end);
  const auto fetch = [&](int stage, int first) {
    if (first < span.end) {
      if constexpr (BY_HALVES) source.keys.fetch(stages, span, first);
      if constexpr (!BY_HALVES) source.fetch(stages + stage * STAGE_BYTES, span, first);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < TILES_AHEAD; ++stage) fetch(stage, begin + stage * TILE);
  const int busy = joins ? cdiv(count, share) : splits;
  Counter* counter = reinterpret_cast<Counter*>(call.parts + blockIdx.x * COUNTER_FLOATS);
  const bool meets = joins && busy > 1, signals = meets && threadIdx.x == THREADS - 1;
  const Counter seen = signals ? peek(counter) : IN_USE;

  Scoring scoring = {{}, call.scale * LOG2_E * REGROWTH, call.mask.key * MASK_BYTES};
  Softmax softmax = {};
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
    const Mask& mask = call.mask;
    const int own = min(16 * row_warp + 8 * side + int(threadIdx.x % 32 / 4), own_rows - 1);
    const int token = team.token(own), head = team.query_head(own);
    const int at = length - team.rows + token;
    const Offset in_mask =
        Offset(team.batch) * mask.batch + Offset(head) * mask.head + Offset(token) * mask.row;
    scoring.views[side] = {at - window + 1, min(at + (call.flags & CAUSAL ? 1 : window), span.end),
                           mask.first + in_mask * MASK_BYTES};
    // A sink is a key with no value, which one lane of the team has already seen.
    const bool sinks = WITH_SINKS && blockIdx.y == 0 && key_warp == 0;
    softmax.tops[side] = sinks ? read_element(call.sinks + head) * LOG2_E : MINUS_INFINITY;
    softmax.totals[side] = sinks && threadIdx.x % 4 == 0;
  }

  wait_for_copies<TILES_AHEAD>();
  __syncthreads();
  source.prepare();
  if (blockIdx.y >= busy) return;
  Multiplier multiplier(shared_memory() + 16 * row_warp * KEY_PITCH);
  const int first_column = 16 * VALUE_STEPS * value_warp, own_key = key_warp * WARP_KEYS;
#pragma unroll 1
  for (int first = begin, stage = 0; first < span.end; first += TILE) {
    char* const tile = stages + stage * STAGE_BYTES;
    if constexpr (!QUANTIZED) wait_for_copies<STAGES - 1>();
    source.land(tile, span, first);
    multiplier.show_tile();
    __syncthreads();
    const bool works = multiplier.needed(own_rows - 16 * row_warp) && first + own_key < span.end;
    Scores scores = {};
    if constexpr (BY_HALVES) {
      source.values.fetch(tile + TILE * KEY_PITCH, span, first);
      commit_copies();
      if (works) multiplier.score(scores, tile, own_key);
      wait_for_copies<0>();
      multiplier.show_tile();
      __syncthreads();
      fetch(stage, first + TILE);
    }
    if (works) {
      if constexpr (!BY_HALVES) multiplier.score(scores, tile, own_key);
      softmax.weigh(scores, scoring.apply(scores, span, first + own_key));
      multiplier.add(softmax.sums, scores, tile + TILE * KEY_PITCH, own_key, first_column);
    }
    // The next packed tile, or half of one, lands where no warp is still reading.
    const bool overwrites = QUANTIZED ? STAGES == 1 : !BY_HALVES;
    if (overwrites || first + TILE >= span.end) __syncthreads();
    if constexpr (!QUANTIZED && !BY_HALVES) fetch(stage, first + STAGES * TILE);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }
  open_counter(counter, seen);

  // The warps' parts take the place of the tiles, and are joined into the block's.
  float* const warp_parts = reinterpret_cast<float*>(stages);
  softmax.store(warp_parts + (key_warp * BLOCK_ROWS + 16 * row_warp) * PART_FLOATS,
                own_rows - 16 * row_warp, first_column);
  __syncthreads();
  float* const parts = call.parts + (joins ? gridDim.x * COUNTER_FLOATS : 0);
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < own_rows * QUADS; item += THREADS) {
    const Part part = join_warps(warp_parts, item / QUADS, item % QUADS);
    const int row = team.output_row(item / QUADS);
    if (joins && !meets) {
      part.finish(call.out + Offset(row) * VALUE_SIZE, item % QUADS);
    } else {
      part.store(parts + (row * splits + blockIdx.y) * PART_FLOATS, item % QUADS);
    }
  }
  if (!meets) return;

  // Whichever block is last joins the parts, always in the order of their splits.
  bool& last = *reinterpret_cast<bool*>(shared_memory());
  __syncthreads();
  if (signals) last = arrives_last(counter, busy);
  __syncthreads();
  if (!last) return;
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < own_rows * QUADS; item += THREADS) {
    const int row = team.output_row(item / QUADS);
    const Part part = join_stored<1>(parts + row * splits * PART_FLOATS, item % QUADS, 0, busy);
    part.finish(call.out + Offset(row) * VALUE_SIZE, item % QUADS);
  }
}
