// A tiled GEMM on simdgroup matrices. WM by WN simdgroups share panels in threadgroup memory, and
// each keeps one block of the tile in registers. A threadgroup covers PARTITION_DEPTH of K.
#include "fragment.h"
#include "panel.h"

namespace autotune {

static_assert(TILE_ROWS == 8 * WM * DOWN && TILE_COLUMNS == 8 * WN * ACROSS, "blocks cover the tile");
static_assert(PANELS_SIZE * sizeof(Staged) <= STAGING_BYTES, "the panels fit");

// `inputs` and `weights` point at this lane's first element of its first fragments.
METAL_FUNC void multiply_panels(
    thread Fragments& sums, const threadgroup Staged* inputs, const threadgroup Staged* weights) {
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

METAL_FUNC void compute(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simdgroup, int lane) {
  const Tile tile = locate(operands, group.y, group.z);
  if (tile.rows <= 0) {
    return;
  }
  const Factors factors = factors_of(operands, tile);
  const int worker = 32 * simdgroup + lane;
  const int row = simdgroup / WN * 8 * DOWN + fragment_row(lane);
  const int column = simdgroup % WN * 8 * ACROSS + fragment_column(lane);
  threadgroup Staged* staged = (threadgroup Staged*)staging;
  const threadgroup Staged* inputs = staged + input_index(row, fragment_column(lane));
  const threadgroup Staged* weights =
      staged + (weight_index(0, fragment_row(lane), column) - weight_index(0, 0, 0));

  Fragments sums;
  clear(sums);
  Panels panels;
  const int first = tile.partition * PARTITION_DEPTH;
  const int end = min(first + PARTITION_DEPTH, int(K));
  if (PREFETCH) {
    load_panels(panels, factors, worker, first);
  }
  for (int k = first; k < end; k += BK) {
    if (!PREFETCH) {
      load_panels(panels, factors, worker, k);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    store_panels(panels, staged, worker);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    // The next panels travel while these are multiplied, at the price of the registers they fill.
    if (PREFETCH && k + BK < end) {
      load_panels(panels, factors, worker, k + BK);
    }
    multiply_panels(sums, inputs, weights);
  }
  finish_fragments<8, 8>(operands, tile, sums, row, column);
}

} // namespace autotune
