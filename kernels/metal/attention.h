// Attention for a few query rows. The rows of all the heads that share a KV head are packed into
// 8x8 matrices, and a threadgroup takes ROWS of them through one split of the keys.
//
// Each tile of keys has three steps. The simdgroups divide its keys to make the scores, threads
// divide its rows for the softmax, and the simdgroups divide the columns of its values. So each
// element of the cache is read by one lane, straight into registers, and only scores are staged.
//
// A kernel's file includes this, and defines what attention_body.metal needs: `Inputs`, which holds
// a `call`; STAGED_ITEMS, of which the queries come first; and `compute`.
#pragma once
#include "attention_cache.h"
#include "attention_parts.h"
#include "simdgroup_mma.h"

namespace autotune {

constant constexpr int ROWS = 8 * ROW_TILES;
constant constexpr int TILE = 8 * KEY_TILES * SIMDGROUPS;
constant constexpr int SCORE_PITCH = TILE + 2;
// A matrix's row lies in four lanes, which between them read a chunk of four runs.
constant constexpr int CHUNK = 4 * RUN;
constant constexpr int HEAD_CHUNKS = (HEAD_SIZE + CHUNK - 1) / CHUNK;
constant constexpr int QUERY_WIDTH = HEAD_CHUNKS * CHUNK;
constant constexpr int QUERY_ITEMS = ROWS * QUERY_WIDTH;
static_assert(ROWS * ROW_LANES <= THREADS, "every row has its lanes for the softmax");

// The inputs that the problem lacks are left unset. Bounds and sinks have two axes.
struct Call {
  Strided<T> queries;
  Cache keys;
  Cache values;
  Strided<Mask> mask;
  Strided<T> sinks;
  Strided<int> bounds;
  device Out* out;
  int rows;
  int slots;
  int window;
  float scale;
};

// One threadgroup's work, and a thread's place in it.
struct Team {
  int batch;
  int head;
  // It has `count` rows from this one on, counted through the sequence's (heads, rows).
  int first_row;
  int count;
  int split;
  int splits;
  // Its number among the `peers` threadgroups that share its KV head.
  int rank;
  int peers;
  int simd;
  int lane;
};

// `place` holds the team of rows in y, and the split in z.
METAL_FUNC Team find_team(int rows, uint3 place, int splits, int simd, int lane) {
  const int packed = HEADS / KV_HEADS * rows;
  const int teams = (packed + ROWS - 1) / ROWS;
  const int own = int(place.y) % teams;
  Team team;
  team.batch = int(place.y) / teams / KV_HEADS;
  team.head = int(place.y) / teams % KV_HEADS;
  team.first_row = team.head * packed + own * ROWS;
  team.count = metal::min(packed - own * ROWS, int(ROWS));
  team.split = int(place.z);
  team.splits = splits;
  team.rank = own * splits + team.split;
  team.peers = teams * splits;
  team.simd = simd;
  team.lane = lane;
  return team;
}

// The positions that one threadgroup reads. In a ring, position 0 lies in slot `oldest`.
struct Span {
  int begin;
  int end;
  int length;
  int oldest;
  int slots;
};

// Past the span its last key is read again, with no weight: an unused slot may hold NaN.
METAL_FUNC int slot_of(Span span, int position) {
  const int turned = metal::min(position, span.end - 1) + span.oldest;
  return turned < span.slots ? turned : turned - span.slots;
}

// Bounds come from the device, and whatever they hold, no read may leave the cache.
METAL_FUNC int read_bound(const thread Call& call, int batch, int index, int most) {
  const constant int64_t* steps = call.bounds.steps;
  const int given = call.bounds.first[batch * steps[0] + index * steps[1]];
  return metal::clamp(given, 0, most);
}

METAL_FUNC Span find_span(const thread Call& call, int batch, int split, int splits) {
  int bounds[3] = {0, call.slots, 0};
  if (BOUNDED) {
    UNROLLED for (int i = 0; i < 3; i++) {
      bounds[i] = read_bound(call, batch, i, call.slots);
    }
  }
  const int start = metal::max(bounds[0], bounds[1] - call.rows - call.window + 1);
  const int tiles = (metal::max(bounds[1] - start, 0) + TILE - 1) / TILE;
  const int share = (tiles + splits - 1) / splits * TILE;
  const int begin = start + split * share;
  return {begin, metal::min(begin + share, bounds[1]), bounds[1], bounds[2], call.slots};
}

// The queries are staged so that each lane finds its eight elements of a chunk side by side. The
// order within a dot product is free, and follows the runs in which the keys are read.
METAL_FUNC int query_index(int row, int item) {
  const int lane = fragment_lane(item % CHUNK / RUN * 2 + item % 2, row % 8);
  return ((item / CHUNK * ROW_TILES + row / 8) * 32 + lane) * RUN + item % RUN / 2 * 2 + row % 2;
}

// Zeros for the rows that the team lacks, and past the end of each head.
METAL_FUNC void pad_queries(threadgroup T* staged, const thread Team& team) {
  for (int i = 32 * team.simd + team.lane; i < QUERY_ITEMS; i += THREADS) {
    if (i / QUERY_WIDTH >= team.count || i % QUERY_WIDTH >= HEAD_SIZE) {
      staged[query_index(i / QUERY_WIDTH, i % QUERY_WIDTH)] = T(0);
    }
  }
}

// Whether the tile of keys from position `first` on lies wholly in the cache's own buffer.
METAL_FUNC bool in_cache(Head source, Span span, int first) {
  return true;
}

// The products of this simdgroup's keys with every row, left in `scores`.
template <typename Keys>
METAL_FUNC void score(
    threadgroup float* scores, const threadgroup T* staged, Keys keys, Span span, int first,
    int simd, int lane) {
  const int key = 8 * KEY_TILES * simd + fragment_row(lane);
  float2 products[KEY_TILES][ROW_TILES];
  UNROLLED for (int i = 0; i < KEY_TILES * ROW_TILES; i++) {
    products[i / ROW_TILES][i % ROW_TILES] = float2(0.0f);
  }
  for (int chunk = 0; chunk < HEAD_CHUNKS; chunk++) {
    // Past the head's end, the queries are zeros.
    const int item = metal::min(chunk * CHUNK + fragment_column(lane) / 2 * RUN, HEAD_SIZE - RUN);
    float runs[KEY_TILES][RUN];
    UNROLLED for (int k = 0; k < KEY_TILES; k++) {
      read_run(runs[k], keys, slot_of(span, first + key + 8 * k), item);
    }
    UNROLLED for (int r = 0; r < ROW_TILES; r++) {
      const threadgroup T* own = staged + ((chunk * ROW_TILES + r) * 32 + lane) * RUN;
      UNROLLED for (int i = 0; i < RUN; i += 2) {
        const float2 pair = float2(static_cast<float>(own[i]), static_cast<float>(own[i + 1]));
        UNROLLED for (int k = 0; k < KEY_TILES; k++) {
          products[k][r] = multiply_add(float2(runs[k][i], runs[k][i + 1]), pair, products[k][r]);
        }
      }
    }
  }
  UNROLLED for (int i = 0; i < KEY_TILES * ROW_TILES * 2; i++) {
    const int k = i / (2 * ROW_TILES);
    const int r = i / 2 % ROW_TILES;
    const int row = 8 * r + fragment_column(lane) + i % 2;
    scores[row * SCORE_PITCH + key + 8 * k] = products[k][r][i % 2];
  }
}

// One row's running softmax, in each of its ROW_LANES lanes. A lane totals its own keys only.
struct Softmax {
  int begin;
  int end;
  const device Mask* mask;
  float top;
  float total;
};

// Turns a row of products into weights, from key `own` on, and gives the factor that brings what
// was summed before to the same top. Every lane calls it; one with no row passes `own` = TILE.
METAL_FUNC float weigh(
    thread Softmax& softmax, threadgroup float* scores, const thread Call& call, Span span,
    int first, int own) {
  float top = softmax.top;
  for (int key = own; key < TILE; key += ROW_LANES) {
    float value = -INFINITY;
    if (first + key >= softmax.begin && first + key < softmax.end) {
      value = scores[key] * call.scale;
      if (BOOLEAN_MASK || ADDITIVE_MASK) {
        const float given =
            static_cast<float>(softmax.mask[slot_of(span, first + key) * call.mask.steps[3]]);
        value = ADDITIVE_MASK ? value + given : given != 0.0f ? value : -INFINITY;
      }
    }
    scores[key] = value;
    top = metal::max(top, value);
  }
  UNROLLED for (int apart = 1; apart < ROW_LANES; apart *= 2) {
    top = metal::max(top, metal::simd_shuffle_xor(top, ushort(apart)));
  }
  const float factor = metal::exp(softmax.top - shift_for(top));
  softmax.top = top;
  softmax.total *= factor;
  for (int key = own; key < TILE; key += ROW_LANES) {
    const float weight = metal::exp(scores[key] - shift_for(top));
    scores[key] = weight;
    softmax.total += weight;
  }
  return factor;
}

// A lane's sums: one row of each tile of rows, and one run of each of its simdgroup's chunks.
struct Sums {
  float2 at[ROW_TILES][CHUNKS][RUN / 2];
};

METAL_FUNC int first_column(int simd, int chunk, int lane) {
  return (simd * CHUNKS + chunk) * CHUNK + fragment_column(lane) / 2 * RUN;
}

template <typename Values>
METAL_FUNC void add_values(
    thread Sums& sums, const threadgroup float* weights, const threadgroup float* factors,
    Values values, Span span, int first, int simd, int lane) {
  UNROLLED for (int r = 0; r < ROW_TILES; r++) {
    const float factor = factors[8 * r + fragment_row(lane)];
    UNROLLED for (int i = 0; i < CHUNKS * RUN / 2; i++) {
      sums.at[r][i / (RUN / 2)][i % (RUN / 2)] *= float2(factor);
    }
  }
  weights += fragment_row(lane) * SCORE_PITCH + fragment_column(lane);
  for (int key = 0; key < TILE && first + key < span.end; key += 8 * KEY_TILES) {
    UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int column = metal::min(first_column(simd, chunk, lane), VALUE_SIZE - RUN);
      float runs[KEY_TILES][RUN];
      UNROLLED for (int k = 0; k < KEY_TILES; k++) {
        read_run(runs[k], values, slot_of(span, first + key + 8 * k + fragment_row(lane)), column);
      }
      UNROLLED for (int j = 0; j < KEY_TILES * ROW_TILES; j++) {
        const int k = j / ROW_TILES;
        const int r = j % ROW_TILES;
        const threadgroup float* own = weights + 8 * r * SCORE_PITCH + key + 8 * k;
        const float2 pair = float2(own[0], own[1]);
        UNROLLED for (int i = 0; i < RUN / 2; i++) {
          const float2 two = float2(runs[k][2 * i], runs[k][2 * i + 1]);
          sums.at[r][chunk][i] = multiply_add(pair, two, sums.at[r][chunk][i]);
        }
      }
    }
  }
}

// Call it once this thread has staged its share of the queries. With SPLIT the output is parts.
// `keys` and `values` are the cache's heads, or have their own `read_run` and `in_cache`.
template <typename Keys, typename Values>
METAL_FUNC void attend(
    const thread Call& call, const thread Team& team, Keys keys, Values values,
    threadgroup T* staged, threadgroup float* scores, threadgroup float* factors) {
  const int batch = team.batch, first_row = team.first_row, count = team.count;
  const int split = team.split, splits = team.splits, simd = team.simd, lane = team.lane;
  const int first_query = batch * HEADS * call.rows + first_row;
  const Span span = find_span(call, batch, split, splits);
  const Head cached_keys = head_of(call.keys, batch, team.head);
  const Head cached_values = head_of(call.values, batch, team.head);
  pad_queries(staged, team);

  const int row = (32 * simd + lane) / ROW_LANES;
  const bool leads = row < ROWS && lane % ROW_LANES == 0;
  const int own_head = (first_row + metal::min(row, count - 1)) / call.rows;
  const int own_row = (first_row + metal::min(row, count - 1)) % call.rows;
  const int at = span.length - call.rows + own_row;
  Softmax softmax = {
      at - call.window + 1, metal::min(at + (CAUSAL ? 1 : call.window), span.end), call.mask.first,
      -INFINITY, 0.0f};
  if (BOOLEAN_MASK || ADDITIVE_MASK) {
    const constant int64_t* steps = call.mask.steps;
    softmax.mask += batch * steps[0] + own_head * steps[1] + own_row * steps[2];
  }
  Sums sums;
  UNROLLED for (int i = 0; i < ROW_TILES * CHUNKS * RUN / 2; i++) {
    sums.at[i / (CHUNKS * RUN / 2)][i / (RUN / 2) % CHUNKS][i % (RUN / 2)] = float2(0.0f);
  }

  threadgroup float* own_scores = scores + metal::min(row, ROWS - 1) * SCORE_PITCH;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (int first = span.begin; first < span.end; first += TILE) {
    // Choosing once for a tile spares most tiles a branch before every load.
    const bool cached = in_cache(keys, span, first);
    if (cached) {
      score(scores, staged, cached_keys, span, first, simd, lane);
    } else {
      score(scores, staged, keys, span, first, simd, lane);
    }
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    const int own_key = row < ROWS ? lane % ROW_LANES : int(TILE);
    const float factor = weigh(softmax, own_scores, call, span, first, own_key);
    if (leads) {
      factors[row] = factor;
    }
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    if (cached) {
      add_values(sums, scores, factors, cached_values, span, first, simd, lane);
    } else {
      add_values(sums, scores, factors, values, span, first, simd, lane);
    }
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }

  UNROLLED for (int apart = 1; apart < ROW_LANES; apart *= 2) {
    softmax.total += metal::simd_shuffle_xor(softmax.total, ushort(apart));
  }
  if (SPLIT && leads && row < count) {
    device Out* part = call.out + (long(first_query + row) * splits + split) * PART_FLOATS;
    part[VALUE_SIZE] = static_cast<Out>(softmax.top);
    part[VALUE_SIZE + 1] = static_cast<Out>(softmax.total);
  } else if (!SPLIT && leads) {
    const float sink =
        SINKS ? static_cast<float>(call.sinks.first[own_head * call.sinks.steps[1]]) : -INFINITY;
    factors[row] = normalizer(softmax.top, softmax.total, sink);
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  UNROLLED for (int j = 0; j < ROW_TILES * CHUNKS; j++) {
    const int held = j / CHUNKS * 8 + fragment_row(lane);
    const int column = first_column(simd, j % CHUNKS, lane);
    if (held < count && column < VALUE_SIZE) {
      const long start = SPLIT ? (long(first_query + held) * splits + split) * PART_FLOATS
                               : output_start(first_query + held, call.rows);
      const float factor = SPLIT ? 1.0f : factors[held];
      UNROLLED for (int i = 0; i < RUN; i++) {
        const float sum = sums.at[j / CHUNKS][j % CHUNKS][i / 2][i % 2];
        call.out[start + column + i] = static_cast<Out>(sum * factor);
      }
    }
  }
}

} // namespace autotune
