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
  const bool aligned = is_aligned(call.x) && tile.aligned() IF(WITH_NORM)(&& is_aligned(norm));
  const int warp = threadIdx.x / 32;
#if STAGES
  if (aligned) start_ring<WARPS>(tile, warp, TURNS);
  const Offset zero = wait_for_inputs();
  call.x = after(call.x, zero), call.residual = after(call.residual, zero);
  IF(WITH_NORM)(norm = after(norm, zero);)
#endif
  float sums[TILES][TOKEN_TILES][4] = {};
#if WITH_NORM
  NormedRows rows = {{{}, call.x, call.m}, norm};
  rows.begin();
#else
  const AdjacentRows rows = {{}, call.x, call.m};
#endif
  add_turns<WARPS, true>(sums, rows, tile, warp, TURNS, aligned);
  IF(WITH_NORM)(rows.end(aligned);)
  gather_sums<WARPS>(sums, warp, reinterpret_cast<float4*>(shared_memory()),
                     [&](int token, int pair, float2 total) {
                       IF(WITH_NORM)(total = NormedRows::normalised(token, total);)
                       store_pair(call, tile, token, pair, total);
                     });
}
