// A GEMM on Hopper's asynchronous tensor cores, which read x from shared memory themselves.
//
// WN warps unpack each batch of products while the one before runs, and four more only copy. K
// keeps its order here, so a row's four lanes read the same run, and each takes two of every eight.
#pragma once
#include "fragments.cuh"
#include "hopper.cuh"
#include "staging.cuh"

using XOrder = Slabs<BM, STEP_X_BYTES>;
// The swizzle repeats at 1024 bytes, counted from address zero.
using Step = Stage<XOrder, Padded<STEP_WEIGHT_BYTES>, 1024>;
// A batch is two products deep: one run of most formats.
constexpr int BATCH_DEPTH = 32;
// The last batch of one step runs on into the next, unless there is no buffer to spare for that.
constexpr bool DRAIN = STAGES == 2;
constexpr int AHEAD = STAGES - 2 + DRAIN;
// Over 64 sums need more registers than an even share, so the copiers then give up some of theirs.
constexpr bool LENDING = TILES * TOKEN_TILES * 4 > 64;
constexpr int EVEN_REGISTERS = 65536 / (THREADS * BLOCKS) / 8 * 8, COPIER_REGISTERS = 56;
constexpr int REGISTERS = EVEN_REGISTERS + (EVEN_REGISTERS - COPIER_REGISTERS) * 4 / WN / 8 * 8;

DEVICE unsigned own_pair(Step step, int row, int eight, const HalfScaling& scaling) {
  if constexpr (QUANTIZED) {
    const Run run = step.weights<RUN_BYTES>(row, eight * 8 / RUN * RUN_BYTES);
    return scaled_pair(lane_code_pair(run, eight % (RUN / 8)), scaling);
  } else {
    return step.weights<4>(row, 16 * eight + threadIdx.x % 4 * 4).at[0];
  }
}

// `row` is this lane's first in the panel. The last batch is left running. The compiler would run
// the products one by one if a branch lay between the batches.
DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], Step step, int row) {
  HalfScaling scalings[2 * TILES];
#pragma unroll
  for (int first = 0; first < BK; first += BATCH_DEPTH) {
    unsigned a[2][TILES][4];
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int k = first + 8 * eight;
        if (k % GROUP_SIZE == 0) scalings[r] = step.scaling(row + 8 * r, k / RUN);
        a[eight / 2][r / 2][eight % 2 * 2 + r % 2] =
            own_pair(step, row + 8 * r, k / 8, scalings[r]);
      }
    }
    open_products(a);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = (first + 16 * half) * ELEMENT_BYTES;
#pragma unroll
      for (int i = 0; i < TILES; ++i) {
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; j += WIDE / 8)
          start_product(&sums[i][j], a[half][i], step.memory, XOrder::place(8 * j, byte));
      }
    }
    commit_products();
    wait_for_products<1>();
  }
}

template <bool REPEATS>
DEVICE void copy_steps(const Block& block) {
  const Step::Sources sources = Step::sources(block);
#pragma unroll 1
  for (int step = -AHEAD; step < block.steps; ++step) {
    if (step >= 0) {
      wait_for_copies<AHEAD - 1>();
      show_shared_to_products();
      meet_block();
    }
    Step::start(block, sources, step + AHEAD);
  }
  if constexpr (REPEATS) meet_block();
}

template <bool REPEATS>
DEVICE void multiply_steps(const Block& block) {
  const int warp_row = threadIdx.x / 32 * (BN / WN);
  float sums[TILES][TOKEN_TILES][4] = {};
  // The zeros must be written before the first product starts.
  finish_products(sums);
#pragma unroll 1
  for (int step = 0; step < block.steps; ++step) {
    if constexpr (DRAIN) wait_for_products<0>();
    meet_block();
    multiply(sums, Step::of(block, step), warp_row + threadIdx.x % 32 / 4);
  }
  finish_products(sums);
  // The buffers are free, so the next block's copies run while these sums are stored.
  if constexpr (REPEATS) meet_block();
  gather_sums<1>(sums, 0, nullptr, [&](int token, int pair, float2 total) {
    block.store(token, warp_row / 2 + pair, total);
  });
}

// `work.each` visits the blocks that these threads compute: several, if it REPEATS.
template <class Work>
DEVICE void compute(const Work& work) {
  if (threadIdx.x < 32 * WN) {
    if constexpr (LENDING) borrow_registers<REGISTERS>();
    work.each([](const Block& block) { multiply_steps<Work::REPEATS>(block); });
  } else {
    if constexpr (LENDING) lend_registers<COPIER_REGISTERS>();
    work.each([](const Block& block) { copy_steps<Work::REPEATS>(block); });
  }
}
