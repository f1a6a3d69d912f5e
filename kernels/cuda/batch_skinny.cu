// Few tokens for each matrix of a batch, such as one for each head.
//
// A block takes one matrix and WN x TILES x 16 of its rows. A head's K is short, so that warps lie
// along N as well.
#include "stack.cuh"
#include "streaming.cuh"

KERNEL(32 * WARPS * WN) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const int part = threadIdx.x / 32 % WARPS, team = threadIdx.x / 32 / WARPS;
  const int first = blockIdx.y * m;
  const bool aligned = stacks_aligned(call);
  call = with_matrix(call, blockIdx.y);
  call.m = first + m;
  const Tile tile = find_tile(call, blockIdx.x * WN + team, 8 * TILES);
  float sums[TILES][TOKEN_TILES][4] = {};
  accumulate(sums, AdjacentRows{{}, x + first * X_ROW_BYTES, m}, tile, part, aligned);
  float4* scratch =
      reinterpret_cast<float4*>(shared_memory()) + team * (WARPS * TILES * TOKEN_TILES * 32);
  gather_sums<WARPS>(sums, part, scratch, [&](int token, int pair, float2 total) {
    store_pair(call, tile, first + token, pair, total);
  });
}
