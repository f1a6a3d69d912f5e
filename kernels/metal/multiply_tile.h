// The end of both tiled main loops, each of which first defines TileSums, k_loop and store_tile.
#pragma once

namespace autotune {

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
