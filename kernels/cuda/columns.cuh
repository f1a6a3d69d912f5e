// The end of the kernels that multiply without tensor cores: from each thread's sums to stores.
#pragma once
#include "epilogue.cuh"

// Every thread holds sums for TOKENS tokens by PAIRS pairs. Threads share those pairs with the
// lanes a multiple of ACROSS away, and with the same lanes of the PARTS warps in their group.
// Each group of warps has ACROSS x PAIRS pairs of the tile, after those of the group before.
template <int ACROSS, int PARTS, int GROUPS, int PAIRS_HELD>
DEVICE void add_and_store(float (&sums)[TOKENS][2 * PAIRS_HELD], const Call& call,
                          const Tile& tile) {
  constexpr int TILE_PAIRS = GROUPS * ACROSS * PAIRS_HELD;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float* scratch = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
#pragma unroll
    for (int column = 0; column < 2 * PAIRS_HELD; ++column) {
      float total = sums[token][column];
#pragma unroll
      for (int mask = 16; mask >= ACROSS; mask /= 2) total += from_lane_xor(total, mask);
      const int pair = (warp / PARTS * ACROSS + lane) * PAIRS_HELD;
      if (lane < ACROSS)
        scratch[((warp % PARTS * TOKENS + token) * TILE_PAIRS + pair) * 2 + column] = total;
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < TOKENS * TILE_PAIRS; index += 32 * PARTS * GROUPS) {
    float2 total = {};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const float* next = scratch + (part * TOKENS * TILE_PAIRS + index) * 2;
      total = {total.x + next[0], total.y + next[1]};
    }
    store_pair(call, tile, index / TILE_PAIRS, index % TILE_PAIRS, total);
  }
}
