// A tensor-core GEMM in which each warp multiplies its own registers. WK warps split each step.
#pragma once
#include "fragments.cuh"
#include "staging.cuh"

using Step = Stage<ByLanes<STEP_X_BYTES, X_RUN_BYTES>, ByLanes<STEP_WEIGHT_BYTES, RUN_BYTES>, 128>;

// `row` and `token` are this lane's first in the panels, and `first_run` its first along K.
DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], Step step, int row, int token,
                     int first_run) {
#pragma unroll
  for (int chunk = 0; chunk < BK / CHUNK / WK; ++chunk) {
    const int run = first_run + chunk * WK * 4;
    Run runs[TILES][2];
    HalfScaling scalings[TILES][2];
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      runs[r / 2][r % 2] = step.weights<RUN_BYTES>(row + 8 * r, run * RUN_BYTES);
      scalings[r / 2][r % 2] = step.scaling(row + 8 * r, run);
    }
    multiply_chunk(sums, runs, scalings, [&](int j, int piece) {
      return Step::XPanel::read<16>(step.memory + 8 * j * STEP_X_BYTES, token,
                                    run * X_RUN_BYTES + piece * 16);
    });
  }
}

DEVICE void compute_block(const Block& block) {
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = warp % WK;
  const int warp_row = warp / WK % WN * (BN / WN), warp_token = warp / (WK * WN) * (BM / WM);
  const Step::Sources sources = Step::sources(block);
  float sums[TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < block.steps; ++step) {
    if (step >= 0) {
      wait_for_copies<STAGES - 2>();
      // Past this barrier the step's data is whole, and the last step's buffer is free.
      __syncthreads();
    }
    Step::start(block, sources, step + STAGES - 1);
    if (step < 0) continue;
    multiply(sums, Step::of(block, step), warp_row + lane / 4, warp_token + lane / 4,
             4 * part + lane % 4);
  }

  if constexpr (WK > 1) __syncthreads();
  float4* scratch =
      reinterpret_cast<float4*>(shared_memory()) + warp / WK * (WK * TILES * TOKEN_TILES * 32);
  gather_sums<WK>(sums, part, scratch, [&](int token, int pair, float2 total) {
    block.store(warp_token + token, warp_row / 2 + pair, total);
  });
}

// `work.each` visits the blocks that these threads compute: several, if it REPEATS.
template <class Work>
DEVICE void compute(const Work& work) {
  work.each([](const Block& block) {
    compute_block(block);
    if constexpr (Work::REPEATS) __syncthreads();
  });
}
