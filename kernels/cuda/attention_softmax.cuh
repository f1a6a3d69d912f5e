// One warp's running softmax: 16 query rows against WARP_KEYS keys of each tile.
// Lane 4g + t holds rows g and g + 8, its two sides, at keys 2t and 2t + 1 of every eight.
#pragma once
#include "attention_cache.cuh"
#include "attention_parts.cuh"

constexpr int KEY_PITCH = row_pitch(HEAD_SIZE), VALUE_PITCH = row_pitch(VALUE_SIZE);
// In steps of 16: a query's length, and the columns of the values that one warp sums.
constexpr int HEAD_STEPS = cdiv(HEAD_SIZE, 16), VALUE_STEPS = PART_SUMS / 16 / VALUE_WARPS;
using Scores = float[WARP_KEYS / 8][4];
using Sums = float[2 * VALUE_STEPS][4];

// Eight packed rows or fewer leave the second side of every lane idle.
constexpr int SIDES = HEADS / KV_HEADS * MOST_ROWS <= 8 ? 1 : 2;

// Of a lane's four scores or sums in a tile, whether the i-th belongs to a row in use.
DEVICE constexpr bool in_use(int i) {
  return i / 2 % 2 < SIDES;
}

// What one query row may see: positions from `begin` to `end`, and its row of a mask.
struct View {
  int begin, end;
  const char* mask;
};

struct Scoring {
  View views[SIDES];
  float scale;
  int mask_step;

  // Reads the mask for each score. No read has a condition, so that all are in flight together.
  DEVICE void add_mask(Scores& scores, const Span& span, int first) const {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) {
      if (!in_use(i)) continue;
      const int slot = span.slot(min(first + i / 4 * 8 + i % 2, span.end - 1));
      unsigned item;
      read_global<MASK_BYTES, false>(&item, views[i / 2 % SIDES].mask + slot * mask_step);
      float& score = scores[i / 4][i % 4];
      if constexpr (MASK_BYTES == 1) {
        score = item ? score : MINUS_INFINITY;
      } else {
        score += element_at(&item, 0) * LOG2_E;
      }
    }
  }

  // Masks the products with the keys from position `first` on. Gives the positive factor by which
  // they are still to be multiplied: where nothing is masked, that costs no instruction of its own.
  DEVICE float apply(Scores& scores, const Span& span, int first) const {
    bool plain = !MASK_BYTES && scale > 0.0f;
#pragma unroll
    for (const View& view : views) plain &= first >= view.begin && first + WARP_KEYS <= view.end;
    if (plain) return scale;
    first += threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) scores[i / 4][i % 4] *= scale;
    if constexpr (MASK_BYTES) add_mask(scores, span, first);
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) {
      if (!in_use(i)) continue;
      const int position = first + i / 4 * 8 + i % 2;
      const View& view = views[i / 2 % SIDES];
      if (position < view.begin || position >= view.end) scores[i / 4][i % 4] = MINUS_INFINITY;
    }
    return 1.0f;
  }
};

// The address that this lane gives to `load_matrices`, for 16 rows of queries.
DEVICE const char* lane_query(const char* queries) {
  return queries + threadIdx.x % 16 * KEY_PITCH + threadIdx.x % 32 / 16 * 16;
}

// The j-th 16 keys' weights, as the tensor cores take them.
DEVICE void round_weights(unsigned (&a)[4], const Scores& weights, int j) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float(&four)[4] = weights[2 * j + i / 2];
    a[i] = round_to_halves(four[i % 2 * 2], four[i % 2 * 2 + 1]);
  }
}

struct Softmax {
  // Each lane totals its own keys only, until `store`.
  float tops[SIDES], totals[SIDES];
  Sums sums;

  // Turns `scale` times the scores into weights, and brings what was summed before to their top.
  DEVICE void weigh(Scores& scores, float scale) {
    float highest[SIDES], shifts[SIDES];
    bool rises = false;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      float top = MINUS_INFINITY;
#pragma unroll
      for (const auto& four : scores) top = fmaxf(top, fmaxf(four[2 * side], four[2 * side + 1]));
      top = fmaxf(tops[side], top * scale);
      top = fmaxf(top, from_lane_xor(top, 1));
      highest[side] = fmaxf(top, from_lane_xor(top, 2));
      shifts[side] = shift_for(highest[side]), rises |= highest[side] != tops[side];
    }
    if (rises) {
#pragma unroll
      for (int side = 0; side < SIDES; ++side) {
        const float factor = two_to_the(tops[side] - shifts[side]);
        tops[side] = highest[side], totals[side] *= factor;
#pragma unroll
        for (auto& four : sums) four[2 * side] *= factor, four[2 * side + 1] *= factor;
      }
    }
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) {
      float& score = scores[i / 4][i % 4];
      const int side = i / 2 % SIDES;
      score = in_use(i) ? two_to_the(__fmaf_rn(score, scale, -shifts[side])) : 0.0f;
      if (in_use(i)) totals[side] += score;
    }
  }

  // Leaves this warp's columns of its first `rows` parts, the first of which is at `parts`.
  DEVICE void store(float* parts, int rows, int first_column) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      if (8 * side >= rows) break;
      float total = totals[side] + from_lane_xor(totals[side], 1);
      total += from_lane_xor(total, 2);
      float* part = parts + (8 * side + lane / 4) * PART_FLOATS;
#pragma unroll
      for (int j = 0; j < 2 * VALUE_STEPS; ++j) {
        float* pair = part + first_column + 8 * j + lane % 4 * 2;
        *reinterpret_cast<float2*>(pair) = {sums[j][2 * side] * REGROWTH,
                                            sums[j][2 * side + 1] * REGROWTH};
      }
      if (first_column == 0 && lane % 4 == 0) {
        part[PART_SUMS] = tops[side], part[PART_SUMS + 1] = total;
      }
    }
  }
};
