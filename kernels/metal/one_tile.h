// The entry of a kernel in which each threadgroup makes one tile. Include it after a main loop.
#pragma once

namespace autotune {

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = tile_at(operands, group.y, group.z);
  if (tile.rows > 0) {
    multiply_tile(operands, tile, tile_views(operands, tile), staging, simd, lane);
  }
}

} // namespace autotune
