// One simdgroup's block of a tile on the matrix units: DOWN by ACROSS products of 16x32 each.
//
// The order of K does not matter to a product, so it is chosen to make a lane's reads contiguous.
// A step is VECTOR / 4 products, and in the i-th of them position p along a fragment's K stands for
// k = p / 4 * VECTOR + 4 * i + p % 4.
#pragma once
#include "nax_mma.h"
#include "epilogue.h"

namespace autotune {

constant constexpr int STEP = 4 * VECTOR;

struct NaxSums {
  float at[PARTS][DOWN][ACROSS][16];
};

// Where a lane's i-th sum of one product lies in that product.
METAL_FUNC int sum_row(int lane, int i) {
  return nax_line(lane) + i % 8 / 4 * 8;
}

METAL_FUNC int sum_column(int lane, int i) {
  return nax_offset(lane) + i / 8 * 16 + i % 4;
}

// A lane's share of 16 outer positions by one step of K, as it is stored.
template <template <int> class Run, bool ALONG_K>
struct Strip {
  Run<(ALONG_K ? VECTOR : 4)> runs[ALONG_K ? 1 : VECTOR / 4][2];
};

template <bool WHOLE, template <int> class Run, bool ALONG_K, typename Matrix>
METAL_FUNC void load_strip(
    thread Strip<Run, ALONG_K>& strip, const thread Matrix& matrix, int lane, int outer, int k) {
  UNROLLED for (int j = 0; j < 2; j++) {
    const int line = nax_line(lane) + 8 * j;
    if constexpr (ALONG_K) {
      load<WHOLE>(strip.runs[0][j], matrix, outer + line, k + nax_offset(lane) / 4 * VECTOR);
    } else {
      UNROLLED for (int i = 0; i < VECTOR / 4; i++) {
        const int depth = line / 4 * VECTOR + 4 * i + line % 4;
        load<WHOLE>(strip.runs[i][j], matrix, outer + nax_offset(lane), k + depth);
      }
    }
  }
}

// Writes the strip's fragment for the i-th product of its step.
template <template <int> class Run, bool ALONG_K>
METAL_FUNC void unpack(thread T* elements, const thread Strip<Run, ALONG_K>& strip, int i) {
  UNROLLED for (int e = 0; e < 8; e++) {
    elements[e] = element<T>(strip.runs[ALONG_K ? 0 : i][e / 4], (ALONG_K ? 4 * i : 0) + e % 4);
  }
}

// Adds one step of K to the block at (row, column) of the tile. x is read from `k` on, and the
// PARTS `weights`, which are read in runs of type `Run`, from `weight_k` on.
template <bool WHOLE, template <int> class Run, typename Matrix>
METAL_FUNC void add_step(
    thread NaxSums& sums,
    const thread InputMatrix& x,
    const thread Matrix* weights,
    int lane,
    int row,
    int column,
    int k,
    int weight_k) {
  Strip<DenseRun, X_ALONG_K> inputs[DOWN];
  Strip<Run, W_ALONG_K> strips[PARTS][2 * ACROSS];
  UNROLLED for (int down = 0; down < DOWN; down++) {
    load_strip<WHOLE>(inputs[down], x, lane, row + 16 * down, k);
  }
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int s = 0; s < 2 * ACROSS; s++) {
      load_strip<WHOLE>(strips[part][s], weights[part], lane, column + 16 * s, weight_k);
    }
  }
  if (!WHOLE) {
    // Guarded loads part the lanes, and a matrix product needs them all.
    simdgroup_barrier(mem_flags::mem_none);
  }
  UNROLLED for (int i = 0; i < VECTOR / 4; i++) {
    UNROLLED for (int part = 0; part < PARTS; part++) {
      UNROLLED for (int across = 0; across < ACROSS; across++) {
        T right[16];
        unpack(right, strips[part][2 * across], i);
        unpack(right + 8, strips[part][2 * across + 1], i);
        UNROLLED for (int down = 0; down < DOWN; down++) {
          T left[8];
          unpack(left, inputs[down], i);
          nax_multiply_add<X_ALONG_K, W_ALONG_K, T>(sums.at[part][down][across], left, right);
        }
      }
    }
  }
}

METAL_FUNC void store_block(
    const thread Operands& operands,
    const thread Tile& tile,
    const thread NaxSums& sums,
    int lane,
    int row,
    int column) {
  UNROLLED for (int down = 0; down < DOWN; down++) {
    UNROLLED for (int c = 0; c < 16 * ACROSS; c++) {
      float parts[PARTS];
      UNROLLED for (int part = 0; part < PARTS; part++) {
        parts[part] = sums.at[part][down][c / 16][c % 16];
      }
      const int across = c / 16 * 32 + sum_column(lane, c % 16);
      epilogue(operands, tile, row + 16 * down + sum_row(lane, c % 16), column + across, parts);
    }
  }
}

} // namespace autotune
