// 8x8 simdgroup matrices. A lane holds two adjacent elements of one row of each; a simdgroup's sums
// are DOWN by ACROSS of them for each part.
#pragma once
#include <metal_simdgroup_matrix>
#include "epilogue.h"

namespace autotune {

METAL_FUNC int fragment_row(int lane) {
  return ((lane >> 2) & 4) | ((lane >> 1) & 3);
}

METAL_FUNC int fragment_column(int lane) {
  return ((lane >> 1) & 4) | ((lane & 1) << 1);
}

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
      metal::simdgroup_matrix<float, 8, 8> left;
      metal::simdgroup_matrix<float, 8, 8> right;
      metal::simdgroup_matrix<float, 8, 8> before;
      metal::simdgroup_matrix<float, 8, 8> after;
      reinterpret_cast<thread float2&>(left.thread_elements()) = inputs[down];
      reinterpret_cast<thread float2&>(right.thread_elements()) = weights[across];
      reinterpret_cast<thread float2&>(before.thread_elements()) = sums.at[part][down][across];
      simdgroup_multiply_accumulate(after, left, right, before);
      sums.at[part][down][across] = reinterpret_cast<thread float2&>(after.thread_elements());
    }
  }
}

// This lane's first sum is at (row, column) of the tile, and its fragments lie the steps apart.
template <int ROW_STEP, int COLUMN_STEP>
METAL_FUNC void finish_fragments(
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
      finish(operands, tile, row + down * ROW_STEP, column + c / 2 * COLUMN_STEP + c % 2, parts);
    }
  }
}

} // namespace autotune
