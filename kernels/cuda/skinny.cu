// Few tokens on the tensor cores. A block owns TILES x 16 weight rows and reads them once, for all
// the tokens. BLOCKS and WIDE_FETCH act in hardware.cuh.
#include "streaming.cuh"
#if WITH_NORM
#include "rms_norm.cuh"
#endif

KERNEL(32 * WARPS) KERNEL_NAME(INPUTS IF(WITH_NORM)(, const char* norm) OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const Tile tile = find_tile(call, blockIdx.x, 8 * TILES);
  const bool aligned = is_aligned(call.x) && tile.aligned();
  const int warp = threadIdx.x / 32;
  float sums[TILES][TOKEN_TILES][4] = {};
#if WITH_NORM
  NormedRows rows = {{call.x, call.m}, norm};
  rows.begin();
  accumulate(sums, rows, tile, warp, aligned && is_aligned(norm));
  rows.end();
#else
  accumulate(sums, AdjacentRows{call.x, call.m}, tile, warp, aligned);
#endif
  gather_sums<WARPS>(sums, warp, reinterpret_cast<float4*>(shared_memory()),
                     [&](int token, int pair, float2 total) {
                       IF(WITH_NORM)(total = NormedRows::normalised(token, total);)
                       store_pair(call, tile, token, pair, total);
                     });
}
