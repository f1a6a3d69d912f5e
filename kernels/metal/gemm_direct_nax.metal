// A GEMM on the matrix units, filled straight from device memory. Each simdgroup has a tile of its
// own, or shares one with others that take turns along K.
#include "nax_tile.h"
#include "split_k.h"

namespace autotune {

static_assert(TILE_ROWS == 16 * DOWN && TILE_COLUMNS == 32 * ACROSS, "the products cover the tile");
static_assert(SPLIT == 1 || SHARES * 4 <= STAGING_BYTES, "the shares fit");

METAL_FUNC void make_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = team_tile(operands, group, simd);
  NaxSums sums = {};
  if (tile.rows > 0) {
    const Factors factors = factors_of(operands, tile);
    int k = simd % SPLIT * STEP;
    if (factors.wide) {
      for (; k + STEP <= K; k += SPLIT * STEP) {
        add_step<true, WeightRun>(sums, factors.x, factors.weights, lane, 0, 0, k, k);
      }
    }
    for (; k < K; k += SPLIT * STEP) {
      add_step<false, WeightRun>(sums, factors.x, factors.weights, lane, 0, 0, k, k);
    }
  }

  if (SPLIT == 1) {
    finish_block(operands, tile, sums, lane, 0, 0);
    return;
  }
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int down = 0; down < DOWN; down++) {
      UNROLLED for (int c = 0; c < 16 * ACROSS; c++) {
        const int row = 16 * down + sum_row(lane, c % 16);
        const int column = c / 16 * 32 + sum_column(lane, c % 16);
        staging[share_index(simd, part, row, column)] = sums.at[part][down][c / 16][c % 16];
      }
    }
  }
  finish_team(operands, tile, staging, simd, lane);
}

} // namespace autotune
