// The main loop of both tiled GEMMs. Each first defines TilePanels, which is what it stages, and
// TileSums, multiply_panels and store_tile.
#pragma once

namespace autotune {

// Multiplies the panels from `k` to `end`, of which there must be one. With AHEAD, the next panels
// travel while these are multiplied, at the price of the registers that they fill.
template <bool WHOLE, bool AHEAD>
METAL_FUNC void k_loop(
    thread TileSums& sums,
    const thread TileViews& views,
    threadgroup Staged* staged,
    int simd,
    int lane,
    int k,
    int end) {
  const int worker = 32 * simd + lane;
  TilePanels panels;
  if (AHEAD) {
    load_panels<WHOLE>(panels, views, worker, k);
  }
  for (; k < end; k += BK) {
    if (!AHEAD) {
      load_panels<WHOLE>(panels, views, worker, k);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    store_panels(panels, staged, worker);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (AHEAD) {
      // The last panels are loaded twice, which keeps the loop free of branches.
      load_panels<WHOLE>(panels, views, worker, min(k + BK, end - BK));
    }
    multiply_panels<WHOLE>(sums, views, staged, simd, lane, k);
  }
}

// Computes and stores a tile that has rows. Every thread of the threadgroup must call it.
METAL_FUNC void multiply_tile(
    const thread Operands& operands,
    const thread Tile& tile,
    const thread TileViews& views,
    threadgroup float* staging,
    int simd,
    int lane) {
  threadgroup Staged* staged = (threadgroup Staged*)staging;
  const int first = tile.partition * PARTITION_DEPTH;
  const int end = min(first + PARTITION_DEPTH, int(K));
  const int whole_end = views.wide ? end - end % BK : first;

  TileSums sums = {};
  if (first < whole_end) {
    k_loop<true, PREFETCH>(sums, views, staged, simd, lane, first, whole_end);
  }
  if (whole_end < end) {
    k_loop<false, false>(sums, views, staged, simd, lane, whole_end, end);
  }
  store_tile(operands, tile, sums, simd, lane);
}

} // namespace autotune
