// The tiled GEMM, for each matrix of a batch.
#include "stack.cuh"
#include "tiled.cuh"

KERNEL(THREADS) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const int token_blocks = cdiv(m, BM), tile_index = blockIdx.x / token_blocks;
  const int first_token = blockIdx.y * m + blockIdx.x % token_blocks * BM;
  const bool aligned = stacks_aligned(call);
  call = with_matrix(call, blockIdx.y);
  call.m = (blockIdx.y + 1) * m;
  compute_block({call, nullptr, find_tile(call, tile_index, BN / 2), tile_index, first_token, 0,
                 STEPS, aligned});
}
