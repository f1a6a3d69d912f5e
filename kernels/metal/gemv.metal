// A GEMV of one or a few rows.
#include "gemv.h"

namespace autotune {

METAL_FUNC void make_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = team_tile(operands, group, simd);
  const Sums sums = lane_sums(operands, tile, simd, lane);
  finish_lanes(operands, tile, sums, staging, simd, lane);
}

} // namespace autotune
