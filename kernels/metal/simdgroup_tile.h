// One simdgroup's block of a tile, as DOWN by ACROSS fragments of sums for each part.
#pragma once
#include "simdgroup_mma.h"
#include "epilogue.h"

namespace autotune {

struct Fragments {
  float2 at[PARTS][DOWN][ACROSS];
};

METAL_FUNC void clear(thread Fragments& sums) {
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int down = 0; down < DOWN; down++) {
      UNROLLED for (int across = 0; across < ACROSS; across++) {
        sums.at[part][down][across] = float2(0.0f);
      }
    }
  }
}

// Adds each product of one of DOWN fragments of x and one of ACROSS fragments of a weight.
// All 32 lanes must call it together.
METAL_FUNC void multiply_add(
    thread Fragments& sums, int part, const thread float2* inputs, const thread float2* weights) {
  UNROLLED for (int down = 0; down < DOWN; down++) {
    UNROLLED for (int across = 0; across < ACROSS; across++) {
      thread float2& sum = sums.at[part][down][across];
      sum = multiply_add(inputs[down], weights[across], sum);
    }
  }
}

// This lane's first sum is at (row, column) of the tile, and its fragments lie the steps apart.
template <int ROW_STEP, int COLUMN_STEP>
METAL_FUNC void store_fragments(
    const thread Operands& operands,
    const thread Tile& tile,
    const thread Fragments& sums,
    int row,
    int column) {
  UNROLLED for (int down = 0; down < DOWN; down++) {
    UNROLLED for (int c = 0; c < 2 * ACROSS; c++) {
      float parts[PARTS];
      UNROLLED for (int part = 0; part < PARTS; part++) {
        parts[part] = sums.at[part][down][c / 2][c % 2];
      }
      epilogue(operands, tile, row + down * ROW_STEP, column + c / 2 * COLUMN_STEP + c % 2, parts);
    }
  }
}

} // namespace autotune
