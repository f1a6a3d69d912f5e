// Attention's two products on any card, where each warp reads a tile for itself.
#pragma once
#include "attention_softmax.cuh"

// A warp's queries stay in shared memory unless HOLD_QUERIES leaves registers for them.
struct Multiplier {
  const char* lane_row;
  unsigned held[HOLD_QUERIES ? HEAD_STEPS : 1][4];

  DEVICE explicit Multiplier(const char* queries) : lane_row(lane_query(queries)) {
#pragma unroll
    for (int step = 0; step < HOLD_QUERIES * HEAD_STEPS; ++step) {
      load_matrices<false>(held[step], lane_row + 32 * step);
    }
  }

  static DEVICE bool needed(int rows) { return rows > 0; }

  static DEVICE void show_tile() {}

  DEVICE void score(Scores& scores, const char* keys, int own_key) {
    const int lane = threadIdx.x % 32;
    keys += (own_key + lane / 16 * 8 + lane % 8) * KEY_PITCH + lane / 8 % 2 * 16;
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; ++step) {
      unsigned(&a)[4] = held[HOLD_QUERIES ? step : 0];
      if constexpr (!HOLD_QUERIES) load_matrices<false>(a, lane_row + 32 * step);
#pragma unroll
      for (int j = 0; j < WARP_KEYS / 16; ++j) {
        unsigned b[4];
        load_matrices<false>(b, keys + 16 * j * KEY_PITCH + 32 * step);
        mma(scores[2 * j], a, b[0], b[1]);
        mma(scores[2 * j + 1], a, b[2], b[3]);
      }
    }
  }

  static DEVICE void add(Sums& sums, const Scores& weights, const char* values, int own_key,
                         int column) {
    values += (own_key + threadIdx.x % 16) * VALUE_PITCH + 2 * column + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int j = 0; j < WARP_KEYS / 16; ++j) {
      unsigned a[4];
      round_weights(a, weights, j);
#pragma unroll
      for (int step = 0; step < VALUE_STEPS; ++step) {
        unsigned b[4];
        load_matrices<true>(b, values + 16 * j * VALUE_PITCH + 32 * step);
        mma(sums[2 * step], a, b[0], b[1]);
        mma(sums[2 * step + 1], a, b[2], b[3]);
      }
    }
  }
};
