// The second launch of a split product: adds the SUMMANDS partial sums of each element in a fixed
// order, one element a thread, and applies the epilogue.
#include "epilogue.h"

namespace autotune {

static_assert(TILE_ROWS == SIMDGROUPS && TILE_COLUMNS == 32, "the threads cover the tile");

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float*, uint3 group, int simd, int lane) {
  const Tile tile = tile_at(operands, group.y, group.z);
  if (simd >= tile.rows || lane >= tile.columns) {
    return;
  }
  const device float* first =
      operands.partials + partial_origin(operands, tile) + (simd * N + lane);
  const long layer = long(BATCH) * operands.m * N;
  float sums[PARTS];
  UNROLLED for (int part = 0; part < PARTS; part++) {
    sums[part] = 0.0f;
    for (int i = 0; i < SUMMANDS; i++) {
      sums[part] += first[i * layer + part * tile.weights[0].width];
    }
  }
  epilogue(operands, tile, simd, lane, sums);
}

} // namespace autotune
