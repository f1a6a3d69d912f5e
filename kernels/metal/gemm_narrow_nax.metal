// gemm_direct_nax.metal for tiles of 16 columns, which give a narrow output twice the threadgroups.
// A product is always 32 columns wide, the one shape that the probe checks. Its second fragment
// holds the other weight of a gated product, or else zeros.
#include "nax_tile.h"
#include "split_k.h"

namespace autotune {

static_assert(TILE_ROWS == 16 * DOWN && TILE_COLUMNS == 16, "the products cover the tile");
static_assert(SPLIT == 1 || PARTIAL_SUMS * 4 <= STAGING_BYTES, "the partials fit");

// A lane's eight sums of the first weight, then its eight of the second.
struct NarrowSums {
  float at[DOWN][16];
};

template <bool WHOLE>
METAL_FUNC void add_narrow_step(
    thread NarrowSums& sums, const thread TileViews& views, int lane, int k) {
  Strip<DenseRun, X_ALONG_K> inputs[DOWN];
  Strip<WeightRun, W_ALONG_K> strips[PARTS];
  UNROLLED for (int down = 0; down < DOWN; down++) {
    load_strip<WHOLE>(inputs[down], views.x, lane, 16 * down, k);
  }
  UNROLLED for (int part = 0; part < PARTS; part++) {
    load_strip<WHOLE>(strips[part], views.weights[part], lane, 0, k);
  }
  if (!WHOLE) {
    // Guarded loads part the lanes, and a matrix product needs them all.
    simdgroup_barrier(mem_flags::mem_none);
  }
  T right[16];
  UNROLLED for (int e = 8 * PARTS; e < 16; e++) {
    right[e] = static_cast<T>(0.0f);
  }
  UNROLLED for (int i = 0; i < VECTOR / 4; i++) {
    UNROLLED for (int part = 0; part < PARTS; part++) {
      unpack(right + 8 * part, strips[part], i);
    }
    UNROLLED for (int down = 0; down < DOWN; down++) {
      T left[8];
      unpack(left, inputs[down], i);
      nax_multiply_add<X_ALONG_K, W_ALONG_K, T>(sums.at[down], left, right);
    }
  }
}

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = split_k_tile(operands, group, simd);
  NarrowSums sums = {};
  if (tile.rows > 0) {
    const TileViews views = tile_views(operands, tile);
    int k = simd % SPLIT * STEP;
    if (views.wide) {
      for (; k + STEP <= K; k += SPLIT * STEP) {
        add_narrow_step<true>(sums, views, lane, k);
      }
    }
    for (; k < K; k += SPLIT * STEP) {
      add_narrow_step<false>(sums, views, lane, k);
    }
  }

  UNROLLED for (int down = 0; down < DOWN; down++) {
    UNROLLED for (int i = 0; i < 8; i++) {
      const int row = 16 * down + sum_row(lane, i);
      const int column = sum_column(lane, i);
      float parts[PARTS];
      UNROLLED for (int part = 0; part < PARTS; part++) {
        parts[part] = sums.at[down][8 * part + i];
        if (SPLIT > 1) {
          staging[partial_index(simd, part, row, column)] = parts[part];
        }
      }
      if (SPLIT == 1) {
        epilogue(operands, tile, row, column, parts);
      }
    }
  }
  if (SPLIT > 1) {
    split_k_reduce(operands, tile, staging, simd, lane);
  }
}

} // namespace autotune
