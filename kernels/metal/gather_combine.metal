// An expert block's last product, for few tokens: each token's TOP_K results, times their scores,
// are added to its residual and rounded once. Each layer of the grid is one token.
#include "gemv.h"
#include "stack.h"

namespace autotune {

static_assert(!BIAS, "each expert's bias is added before its score, and not by `finish`");

template <typename Indices, typename Scores>
METAL_FUNC void compute_tiles(
    const thread Operands& stacks,
    Indices indices,
    Scores scores,
    threadgroup float* staging,
    uint3 group,
    int simd,
    int lane) {
  const int token = int(group.z);
  const uint3 place = uint3(0u, group.y, 0u);
  const bool first_share = simd % SPLIT == 0 && turn_of(lane) == 0;
  Sums totals = {};
  for (int choice = token * TOP_K; choice < (token + 1) * TOP_K; choice++) {
    const Operands own = with_expert(stacks, expert_at(indices, choice), choice, token, 1);
    const Tile tile = split_k_tile(own, place, simd);
    const Sums sums = lane_sums(own, tile, simd, lane);
    const float score = static_cast<float>(scores[choice]);
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      const int column = column_of(lane) + c;
      float sum = sums.at[0][0][c];
      if (EXPERT_BIAS && first_share && tile.rows > 0 && column < tile.columns) {
        sum += static_cast<float>(own.weights[0].bias[tile.column + column]);
      }
      totals.at[0][0][c] = fma(score, sum, totals.at[0][0][c]);
    }
  }
  const Operands own = with_expert(stacks, 0, 0, token, 1);
  const Tile tile = split_k_tile(own, place, simd);
  reduce_lanes(own, tile, totals, staging, simd, lane);
}

} // namespace autotune
