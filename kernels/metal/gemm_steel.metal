// MLX's own block loader and block MMA, whose headers are compiled before this, at any legal tile
// and with our epilogue. MLX's entry points cannot serve: they need function constants.
#include "simdgroup_tile.h"

namespace autotune {

constant constexpr int PAD_ELEMENTS = PAD / int(sizeof(T));
constant constexpr int X_LINES = X_ALONG_K ? TILE_ROWS : BK;
constant constexpr int X_SPAN = X_ALONG_K ? BK : TILE_ROWS;
constant constexpr int X_PITCH = X_SPAN + PAD_ELEMENTS;
constant constexpr int W_LINES = W_ALONG_K ? TILE_COLUMNS : BK;
constant constexpr int W_SPAN = W_ALONG_K ? BK : TILE_COLUMNS;
constant constexpr int W_PITCH = W_SPAN + PAD_ELEMENTS;
static_assert((X_LINES * X_PITCH + W_LINES * W_PITCH) * sizeof(T) <= STAGING_BYTES, "panels fit");

using InputLoader = mlx::steel::BlockLoader<T, X_LINES, X_SPAN, X_PITCH, X_ALONG_K, THREADS>;
using WeightLoader = mlx::steel::BlockLoader<T, W_LINES, W_SPAN, W_PITCH, W_ALONG_K, THREADS>;
using Multiplier = mlx::steel::
    BlockMMA<T, T, TILE_ROWS, TILE_COLUMNS, BK, WM, WN, !X_ALONG_K, W_ALONG_K, X_PITCH, W_PITCH>;

// Stages `outer` by `depth` valid elements, zero elsewhere, and moves on along K.
template <int OUTER, bool ALONG_K, typename Loader>
METAL_FUNC void stage(thread Loader& loader, int outer, int depth) {
  if (outer == OUTER && depth == BK) {
    loader.load_unsafe();
  } else {
    loader.load_safe(short2(short(ALONG_K ? depth : outer), short(ALONG_K ? outer : depth)));
  }
  loader.next();
}

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = tile_at(operands, group.y, group.z);
  if (tile.rows <= 0) {
    return;
  }
  const TileViews views = tile_views(operands, tile);
  threadgroup T* inputs = (threadgroup T*)staging;
  threadgroup T* weights = inputs + X_LINES * X_PITCH;
  InputLoader x(views.x.values, views.x.pitch, inputs, simd, lane);
  WeightLoader w(views.weights[0].values, views.weights[0].pitch, weights, simd, lane);
  Multiplier multiplier(simd, lane);

  for (int k = 0; k < K; k += BK) {
    const int depth = K % BK == 0 ? int(BK) : min(int(BK), K - k);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    stage<TILE_ROWS, X_ALONG_K>(x, tile.rows, depth);
    stage<TILE_COLUMNS, W_ALONG_K>(w, tile.columns, depth);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    multiplier.mma(inputs, weights);
  }

  Fragments sums;
  UNROLLED for (int down = 0; down < DOWN; down++) {
    UNROLLED for (int across = 0; across < ACROSS; across++) {
      sums.at[0][down][across] = multiplier.Ctile.frag_at(short(down), short(across));
    }
  }
  store_fragments<8 * WM, 8 * WN>(operands, tile, sums, multiplier.sm, multiplier.sn);
}

} // namespace autotune
