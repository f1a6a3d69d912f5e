// Few tokens on the tensor cores. A block owns TILES x 16 weight rows and reads them once, for all
// the tokens. BLOCKS and WIDE_FETCH act in hardware.cuh.
#include "streaming.cuh"

KERNEL(32 * WARPS) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const Tile tile = find_tile(call, blockIdx.x, 8 * TILES);
  float sums[TILES][TOKEN_TILES][4] = {};
  accumulate(sums, AdjacentRows{call.x, call.m}, tile, threadIdx.x / 32,
             is_aligned(call.x) && tile.aligned());
  gather_sums<WARPS>(
      sums, threadIdx.x / 32, reinterpret_cast<float4*>(shared_memory()),
      [&](int token, int pair, float2 total) { store_pair(call, tile, token, pair, total); });
}
