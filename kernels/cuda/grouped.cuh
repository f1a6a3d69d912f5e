// The entry point of a grouped GEMM, whose rows segments.cu has cut up by expert. It follows the
// header that defines `compute`.
//
// The grid may have any size: its blocks take the tiles in turn. Neighbours share their rows of x.
#pragma once
#include "stack.cuh"
#include "staging.cuh"

struct Segments {
  static constexpr bool REPEATS = true;
  const Call& call;
  const uint2* table;

  DEVICE Words<8> entry(int index) const {
    return load<8, 8>(reinterpret_cast<const char*>(table + index), 8);
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
    const unsigned across = cdiv(call.weights[0].n, GATED ? BN / 2 : BN);
    const unsigned tiles = entry(0).at[0] * across;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
      const int segment = index / across, tile_index = index % across;
      const Words<8> start = entry(1 + segment);
      Call own = with_expert(call, start.at[1]);
      own.m = entry(2 + segment).at[0];
      visit(Block{own, nullptr, find_tile(own, tile_index, BN / 2), tile_index, int(start.at[0]), 0,
                  STEPS, stacks_aligned(call)});
    }
  }
};

KERNEL(THREADS) KERNEL_NAME(INPUTS, const uint2* table OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  compute(Segments{call, table});
}
