// A GEMM on Hopper's asynchronous tensor cores, which read x from shared memory themselves.
//
// WN warps unpack each batch of products while the one before runs, and four more only copy. It
// follows a header that defines the `Step`, `Copier` and `Unpacker` of the weight's layout.
#pragma once
#include "fragments.cuh"
#include "hopper.cuh"
#include "staging.cuh"

// A batch is two products deep: one run of most formats.
constexpr int BATCH_DEPTH = 32;
// The last batch of one step runs on into the next, unless there is no buffer to spare for that.
constexpr bool DRAIN = STAGES == 2;
constexpr int AHEAD = STAGES - 2 + DRAIN;
// Over 64 sums need more registers than an even share, so the copiers then give up some of theirs.
constexpr bool LENDING = TILES * TOKEN_TILES * 4 > 64;
constexpr int EVEN_REGISTERS = 65536 / (THREADS * BLOCKS) / 8 * 8, COPIER_REGISTERS = 56;
constexpr int REGISTERS = EVEN_REGISTERS + (EVEN_REGISTERS - COPIER_REGISTERS) * 4 / WN / 8 * 8;

// The last batch is left running. The compiler would run the products one by one if a branch lay
// between the batches.
DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], Step step, int warp_row) {
  Unpacker unpacker = {step, warp_row};
#pragma unroll
  for (int first = 0; first < BK; first += BATCH_DEPTH) {
    unsigned a[2][TILES][4];
    unpacker.batch(a, first);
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
  Copier copier(block);
#pragma unroll 1
  for (int step = -AHEAD; step < block.steps; ++step) {
    if (step >= 0) {
      copier.before_barrier(step);
      wait_for_copies<AHEAD - 1>();
      show_shared_to_products();
      meet_block();
      copier.after_barrier(step);
    }
    copier.start(step + AHEAD);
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
    multiply(sums, Step::of(block, step), warp_row);
  }
  finish_products(sums);
  // The buffers are free, so the next block's copies run while these sums are stored.
  if constexpr (REPEATS) meet_block();
  gather_sums<1>(sums, 0, nullptr, [&](int token, int pair, float2 total) {
    block.store(token, warp_row / 2 + Unpacker::pair(pair), total);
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
