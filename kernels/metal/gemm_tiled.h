// A tiled GEMM's products. WM by WN simdgroups share panels in threadgroup memory, and each
// keeps one block of the tile in registers. A threadgroup covers PARTITION_DEPTH of K.
#pragma once
#include "block_loader.h"
#include "simdgroup_tile.h"

namespace autotune {

static_assert(TILE_ROWS == 8 * WM * DOWN && TILE_COLUMNS == 8 * WN * ACROSS, "blocks cover it");
static_assert(PANELS_SIZE * sizeof(Staged) <= STAGING_BYTES, "the panels fit");

typedef Panels TilePanels;
typedef Fragments TileSums;

// Where in the tile a lane's first sum lies.
METAL_FUNC int first_row(int simd, int lane) {
  return simd / WN * 8 * DOWN + fragment_row(lane);
}

METAL_FUNC int first_column(int simd, int lane) {
  return simd % WN * 8 * ACROSS + fragment_column(lane);
}

template <bool WHOLE>
METAL_FUNC void multiply_panels(
    thread TileSums& sums,
    const thread TileViews& views,
    const threadgroup Staged* staged,
    int simd,
    int lane,
    int first_k) {
  // This lane's first element of its first fragments.
  const threadgroup Staged* inputs =
      staged + input_index(first_row(simd, lane), fragment_column(lane));
  const threadgroup Staged* weights = staged +
      (weight_index(0, fragment_row(lane), first_column(simd, lane)) - weight_index(0, 0, 0));
  UNROLLED for (int k = 0; k < BK; k += 8) {
    // Keeps the compiler from hoisting every step's loads, which would not fit in registers.
    simdgroup_barrier(mem_flags::mem_none);
    float2 left[DOWN];
    UNROLLED for (int down = 0; down < DOWN; down++) {
      left[down] = float2(
          static_cast<float>(inputs[input_index(8 * down, k)]),
          static_cast<float>(inputs[input_index(8 * down, k + 1)]));
    }
    UNROLLED for (int part = 0; part < PARTS; part++) {
      float2 right[ACROSS];
      UNROLLED for (int across = 0; across < ACROSS; across++) {
        right[across] = float2(
            static_cast<float>(weights[weight_index(part, k, 8 * across)]),
            static_cast<float>(weights[weight_index(part, k, 8 * across + 1)]));
      }
      simdgroup_barrier(mem_flags::mem_none);
      multiply_add(sums, part, left, right);
    }
  }
}

METAL_FUNC void store_tile(
    const thread Operands& operands,
    const thread Tile& tile,
    const thread TileSums& sums,
    int simd,
    int lane) {
  store_fragments<8, 8>(operands, tile, sums, first_row(simd, lane), first_column(simd, lane));
}

} // namespace autotune

#include "multiply_tile.h"
