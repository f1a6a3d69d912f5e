// How warpgroup.cuh reads an NxK weight. K keeps its order, so a row's four lanes read the same run,
// and each takes two of every eight.
#pragma once
#include "hopper.cuh"
#include "staging.cuh"

using XOrder = Slabs<BM, STEP_X_BYTES>;
// The swizzle repeats at 1024 bytes, counted from address zero.
using Step = Stage<XOrder, Padded<STEP_WEIGHT_BYTES>, 1024>;

struct Copier {
  const Block& block;
  Step::Sources sources;

  DEVICE Copier(const Block& block) : block(block), sources(Step::sources(block)) {}
  DEVICE void start(int step) const { Step::start(block, sources, step); }
  DEVICE void before_barrier(int) const {}
  DEVICE void after_barrier(int) const {}
};

// `first_row` is the warp's first in the panel.
struct Unpacker {
  Step step;
  int first_row;
  HalfScaling scalings[2 * TILES];

  // Which of the warp's pairs of columns `gather_sums` means.
  static DEVICE int pair(int counted) { return counted; }

  DEVICE unsigned own_pair(int row, int eight, const HalfScaling& scaling) const {
    if constexpr (QUANTIZED) {
      const Run run = step.weights<RUN_BYTES>(row, eight * 8 / RUN * RUN_BYTES);
      return scaled_pair(lane_code_pair(run, eight % (RUN / 8)), scaling);
    } else {
      return step.weights<4>(row, 16 * eight + threadIdx.x % 4 * 4).at[0];
    }
  }

  // Two products' weights, from `first` along K on.
  DEVICE void batch(unsigned (&a)[2][TILES][4], int first) {
    const int row = first_row + threadIdx.x % 32 / 4;
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int k = first + 8 * eight;
        if (k % GROUP_SIZE == 0) scalings[r] = step.scaling(row + 8 * r, k / RUN);
        a[eight / 2][r / 2][eight % 2 * 2 + r % 2] = own_pair(row + 8 * r, k / 8, scalings[r]);
      }
    }
  }
};
