// A GEMM on the matrix units, filled straight from device memory. Each simdgroup has a tile of its
// own, or shares one with others that take turns along K.
#include "nax_tile.h"
#include "split_k.h"

namespace autotune {

static_assert(TILE_ROWS == 16 * DOWN && TILE_COLUMNS == 32 * ACROSS, "the products cover the tile");
static_assert(SPLIT == 1 || PARTIAL_SUMS * 4 <= STAGING_BYTES, "the partials fit");

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = split_k_tile(operands, group, simd);
  NaxSums sums = {};
  if (tile.rows > 0) {
    const TileViews views = tile_views(operands, tile);
    int k = simd % SPLIT * STEP;
    if (views.wide) {
      for (; k + STEP <= K; k += SPLIT * STEP) {
        add_step<true, WeightRun>(sums, views.x, views.weights, lane, 0, 0, k, k);
      }
    }
    for (; k < K; k += SPLIT * STEP) {
      add_step<false, WeightRun>(sums, views.x, views.weights, lane, 0, 0, k, k);
    }
  }

  if (SPLIT == 1) {
    store_block(operands, tile, sums, lane, 0, 0);
    return;
  }
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int down = 0; down < DOWN; down++) {
      UNROLLED for (int c = 0; c < 16 * ACROSS; c++) {
        const int row = 16 * down + sum_row(lane, c % 16);
        const int column = c / 16 * 32 + sum_column(lane, c % 16);
        staging[partial_index(simd, part, row, column)] = sums.at[part][down][c / 16][c % 16];
      }
    }
  }
  split_k_reduce(operands, tile, staging, simd, lane);
}

} // namespace autotune
