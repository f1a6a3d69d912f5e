// An expert block's last product, for few tokens: each token's TOP_K results, times their scores,
// are added to its residual and rounded once.
//
// A block takes one token and TILES x 16 columns. WARPS warps share K for each of its choices.
#include "routing.cuh"
#include "stack.cuh"
#include "streaming.cuh"

KERNEL(32 * WARPS * TOP_K)
KERNEL_NAME(INPUTS, const unsigned* indices, const char* scores OUTPUTS SIZES, int experts) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const int warp = threadIdx.x / 32, token = blockIdx.y, choice = token * TOP_K + warp / WARPS;
  const bool aligned = stacks_aligned(call);
  constexpr int SCORE_BYTES = FLOAT32_SCORES ? 4 : ELEMENT_BYTES;
  const auto bits = load<SCORE_BYTES, SCORE_BYTES>(scores + choice * SCORE_BYTES, SCORE_BYTES);
  const float score = FLOAT32_SCORES ? __uint_as_float(bits.at[0]) : element_at(bits.at, 0);
  call = with_expert(call, expert_at(indices, choice, experts));
  const Tile tile = find_tile(call, blockIdx.x, 8 * TILES);
  float sums[TILES][1][4] = {};
  accumulate(sums, AdjacentRows{x + choice * X_ROW_BYTES, 1}, tile, warp % WARPS, aligned);
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float& sum = sums[i][0][2 * side];
      const Offset row = tile.readable_row(8 * i + threadIdx.x % 32 / 4, side);
      if (WITH_BIAS && warp % WARPS == 0) sum += read_element(tile.sides[0].bias + row);
      sum *= score;
    }
  }
  const auto store = [&](int column, float total) {
    if (column >= n0) return;
    const Offset at = Offset(token) * n0 + column;
    out0[at] = to_element(WITH_RESIDUAL ? total + read_element(call.residual + at) : total);
  };
  gather_sums<WARPS * TOP_K>(sums, warp, reinterpret_cast<float4*>(shared_memory()),
                             [&](int row, int pair, float2 total) {
                               if (row) return;
                               store(tile.row(pair, 0), total.x);
                               store(tile.row(pair, 1), total.y);
                             });
}
