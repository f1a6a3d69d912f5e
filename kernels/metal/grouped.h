// The entry of a grouped GEMM, whose rows segments.metal has cut up by expert. Include it after a
// main loop. The grid's `layers` take the segments in turn, and are enough if the rows are sorted.
#pragma once
#include "stack.h"

namespace autotune {

METAL_FUNC void compute_tiles(
    const thread Operands& stacks,
    const device uint* table,
    int layers,
    threadgroup float* staging,
    uint3 group,
    int simd,
    int lane) {
  const int count = int(table[0]);
  for (int segment = int(group.z); segment < count; segment += layers) {
    const device uint* entry = table + 2 * (1 + segment);
    const int first = int(entry[0]);
    const Operands own = with_expert(stacks, int(entry[1]), first, first, int(entry[2]) - first);
    const Tile tile = tile_at(own, group.y, 0u);
    multiply_tile(own, tile, tile_views(own, tile), staging, simd, lane);
  }
}

} // namespace autotune
