// The entry point of a tiled kernel whose tokens all meet the same weights. It follows the header
// that defines `compute`.
#pragma once
#include "staging.cuh"

struct OneBlock {
  static constexpr bool REPEATS = false;
  const Block& block;

  template <class Visit>
  DEVICE void each(Visit visit) const {
    visit(block);
  }
};

#if SPLITS == 1
KERNEL(THREADS) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  float2* partials = nullptr;
  TAKE_EPILOGUE;
#else
KERNEL(THREADS) KERNEL_NAME(INPUTS, float2* partials SIZES) {
  Call call = {};
#endif
  TAKE_SIZES;
  TAKE_OPERANDS;
  // Neighbouring blocks share weights, so that all but the first find them in L2.
  const int token_blocks = cdiv(m, BM), first_token = blockIdx.x % token_blocks * BM;
  const int tile_index = blockIdx.x / token_blocks, first_step = blockIdx.y * STEPS_A_BLOCK;
  const Tile tile = find_tile(call, tile_index, BN / 2);
  compute(OneBlock{{call, partials, tile, tile_index, first_token, first_step,
                    min(STEPS_A_BLOCK, STEPS - first_step), is_aligned(call.x) && tile.aligned()}});
}
