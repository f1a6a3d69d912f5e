// Adds a tiled kernel's SPLITS float32 partial sums in a fixed order, and applies the epilogue.
// A block takes TOKENS tokens of one tile of BN weight rows; a thread takes one pair.
#include "epilogue.cuh"

constexpr int THREADS = TOKENS * BN / 2;

KERNEL(THREADS)
KERNEL_NAME(const float2* partials EACH_WEIGHT(BIAS_INPUT) RESIDUAL_INPUT OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_EPILOGUE;
  const int token_blocks = cdiv(m, TOKENS), tile_index = blockIdx.x / token_blocks;
  const int token = blockIdx.x % token_blocks * TOKENS + threadIdx.x / (BN / 2);
  const int pair = threadIdx.x % (BN / 2);
  if (token >= m) return;
  const Offset pairs = gridDim.x / token_blocks * Offset(BN / 2);
  float2 total = {};
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
    const float2 next =
        partials[(Offset(split) * m + token) * pairs + tile_index * (BN / 2) + pair];
    total = {total.x + next.x, total.y + next.y};
  }
  store_pair(call, find_tile(call, tile_index, BN / 2), token, pair, total);
}
