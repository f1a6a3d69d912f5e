// A GEMV of one or a few rows.
#include "gemv.h"

namespace autotune {

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = split_k_tile(operands, group, simd);
  const Sums sums = lane_sums(operands, tile, simd, lane);
  reduce_lanes(operands, tile, sums, staging, simd, lane);
}

} // namespace autotune
