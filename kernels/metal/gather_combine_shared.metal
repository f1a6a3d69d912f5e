// The last products of TOP_K routed experts and of one shared expert, added up with the residual.
// Each layer of the grid is one token.
#include "gemv.h"
#include "stack.h"

namespace autotune {

// Without a SHARED_GATE, `gates` is not read.
template <typename Indices, typename Scores, typename Gates>
METAL_FUNC void compute_tiles(
    const thread Operands& stacks,
    const thread Operands& shared,
    Indices indices,
    Scores scores,
    Gates gates,
    threadgroup float* staging,
    uint3 group,
    int simd,
    int lane) {
  const int token = int(group.z);
  const uint3 place = uint3(0u, group.y, 0u);
  Operands own = with_expert(shared, 0, token, token, 1);
  float score = SHARED_GATE ? 1.0f / (1.0f + metal::precise::exp(-float(gates[token]))) : 1.0f;
  Sums totals = {};
  for (int slot = -1; slot < TOP_K; slot++) {
    if (slot >= 0) {
      const int choice = token * TOP_K + slot;
      own = with_expert(stacks, expert_at(indices, choice), choice, token, 1);
      score = static_cast<float>(scores[choice]);
    }
    const Sums sums = lane_sums(own, split_k_tile(own, place, simd), simd, lane);
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      totals.at[0][0][c] = fma(score, sums.at[0][0][c], totals.at[0][0][c]);
    }
  }
  reduce_lanes(own, split_k_tile(own, place, simd), totals, staging, simd, lane);
}

} // namespace autotune
