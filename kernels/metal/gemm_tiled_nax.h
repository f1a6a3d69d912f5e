// A tiled GEMM's products on the matrix units, in place of gemm_tiled.h. Only the weights are
// staged, so that each is unpacked once for WM simdgroups; x comes straight from device memory.
#pragma once
#include "nax_tile.h"
#include "block_loader.h"

namespace autotune {

static_assert(TILE_ROWS == 16 * WM * DOWN && TILE_COLUMNS == 32 * WN * ACROSS, "blocks cover it");
static_assert(PARTS * WeightPanel::SIZE * sizeof(T) <= STAGING_BYTES, "the panels fit");
static_assert(BK % STEP == 0, "a panel is whole steps");

typedef WeightPanels TilePanels;
typedef NaxSums TileSums;

// A weight's panel, read as a dense matrix is. It is zero past K, so no read needs a guard.
struct StagedMatrix {
  const threadgroup T* values;
};

template <bool WHOLE, int LENGTH>
METAL_FUNC void load(
    thread DenseRun<LENGTH>& run, const thread StagedMatrix& matrix, int outer, int k) {
  const threadgroup T* source =
      matrix.values + (outer * WeightPanel::OUTER_STEP + k * WeightPanel::K_STEP);
  UNROLLED for (int i = 0; i < LENGTH; i += 4) {
    const vec<T, 4> four = *(const threadgroup vec<T, 4>*)(source + i);
    UNROLLED for (int j = 0; j < 4; j++) {
      run.elements[i + j] = four[j];
    }
  }
}

METAL_FUNC int block_row(int simd) {
  return simd / WN * 16 * DOWN;
}

METAL_FUNC int block_column(int simd) {
  return simd % WN * 32 * ACROSS;
}

template <bool WHOLE>
METAL_FUNC void multiply_panels(
    thread TileSums& sums,
    const thread TileViews& views,
    const threadgroup T* staged,
    int simd,
    int lane,
    int first_k) {
  const int row = block_row(simd);
  const int column = block_column(simd);
  StagedMatrix weights[PARTS];
  UNROLLED for (int part = 0; part < PARTS; part++) {
    weights[part].values = staged + part * WeightPanel::SIZE;
  }
  // A block below the last row only helps to stage.
  if (!RAGGED_ROWS || row < views.x.count) {
    // Unrolled, every step's loads would be hoisted, and would not fit in registers.
    _Pragma("clang loop unroll(disable)") for (int step = 0; step < BK; step += STEP) {
      add_step<WHOLE, DenseRun>(sums, views.x, weights, lane, row, column, first_k + step, step);
    }
  }
}

METAL_FUNC void store_tile(
    const thread Operands& operands,
    const thread Tile& tile,
    const thread TileSums& sums,
    int simd,
    int lane) {
  store_block(operands, tile, sums, lane, block_row(simd), block_column(simd));
}

} // namespace autotune

#include "multiply_tile.h"
