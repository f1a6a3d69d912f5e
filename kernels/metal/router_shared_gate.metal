// A router's product, and then that of its normed row with the one row of a shared expert's gate.
#include "router_product.metal"

namespace autotune {

METAL_FUNC void compute_shared_gate(
    const thread Operands& operands, device T* gate, const threadgroup T* row, int worker) {
  if (worker / 32 != SIMDGROUPS - 1) {
    return;
  }
  Tile tile = tile_at(operands, 0u, 0u);
  tile.weights[0] = operands.weights[1];
  tile.columns = 1;
  WeightMatrix matrix;
  view_weight(matrix, tile, 0);
  float sums[TILE_COLUMNS] = {0.0f};
  add_products<false>(sums, matrix, row, worker % 32);
  const float sum = simd_sum(sums[0]);
  if (worker % 32 == 0) {
    *gate = static_cast<T>(BIAS ? sum + float(tile.weights[0].bias[0]) : sum);
  }
}

} // namespace autotune
