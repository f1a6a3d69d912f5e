// A GEMM on (high, low) pairs of float32, in compensated arithmetic. A thread keeps TM by TN sums.
//
// Metal may fuse a multiplication into the addition that follows it, even in its safe mode, and
// that would break the exact sum below. So no bare product ever feeds an addition: each is an
// explicit fma, which leaves the compiler nothing to fuse.
#include "block_loader.h"

namespace autotune {

constant constexpr int THREADS_DOWN = TILE_ROWS / TM;
constant constexpr int THREADS_ACROSS = TILE_COLUMNS / TN;
static_assert(THREADS_DOWN * THREADS_ACROSS == THREADS, "the threads cover the tile");
static_assert(2 * PANELS_SIZE * sizeof(float) <= STAGING_BYTES, "both sets of panels fit");

struct Pair {
  float high;
  float low;
};

// Knuth's two-sum: the rounded sum, and exactly what the rounding lost.
METAL_FUNC Pair exact_sum(float a, float b) {
  Pair sum;
  sum.high = a + b;
  const float from_b = sum.high - a;
  sum.low = (a - (sum.high - from_b)) + (b - from_b);
  return sum;
}

METAL_FUNC void add_product(thread Pair& sum, const thread Pair& a, const thread Pair& b) {
  const float cross_terms = fma(a.high, b.low, a.low * b.high);
  const float product = fma(a.high, b.high, cross_terms);
  const float lost = fma(a.high, b.high, -product) + cross_terms;
  const Pair total = exact_sum(sum.high, product);
  sum.high = total.high;
  sum.low += total.low + lost;
}

METAL_FUNC Pair pair_at(const threadgroup float* staging, int index) {
  Pair pair;
  pair.high = staging[index];
  pair.low = staging[PANELS_SIZE + index];
  return pair;
}

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = tile_at(operands, group.y, group.z);
  if (tile.rows <= 0) {
    return;
  }
  const TileViews highs = tile_views(operands, tile);
  TileViews lows;
  view_dense<TILE_ROWS>(lows.x, operands.x_low, operands.m, tile.batch, tile.row, tile.rows);
  view_dense<TILE_COLUMNS>(
      lows.weights[0], tile.weights[0].low, N, tile.batch, tile.column, tile.columns);
  const bool wide = highs.wide && lows.x.wide && lows.weights[0].wide;
  const int worker = 32 * simd + lane;
  const int first_row = worker / THREADS_ACROSS;
  const int first_column = worker % THREADS_ACROSS;

  Pair sums[TM][TN] = {};
  for (int k = 0; k < K; k += BK) {
    Panels high_panels;
    Panels low_panels;
    if (wide && k + BK <= K) {
      load_panels<true>(high_panels, highs, worker, k);
      load_panels<true>(low_panels, lows, worker, k);
    } else {
      load_panels<false>(high_panels, highs, worker, k);
      load_panels<false>(low_panels, lows, worker, k);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    store_panels(high_panels, staging, worker);
    store_panels(low_panels, staging + PANELS_SIZE, worker);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (int i = 0; i < BK; i++) {
      Pair weights[TN];
      UNROLLED for (int c = 0; c < TN; c++) {
        weights[c] = pair_at(staging, weight_index(0, i, first_column + c * THREADS_ACROSS));
      }
      UNROLLED for (int r = 0; r < TM; r++) {
        const Pair input = pair_at(staging, input_index(first_row + r * THREADS_DOWN, i));
        UNROLLED for (int c = 0; c < TN; c++) {
          add_product(sums[r][c], input, weights[c]);
        }
      }
    }
    // The low part is a plain float32 sum, and is accurate only while it stays small.
    UNROLLED for (int r = 0; r < TM; r++) {
      UNROLLED for (int c = 0; c < TN; c++) {
        sums[r][c] = exact_sum(sums[r][c].high, sums[r][c].low);
      }
    }
  }

  const long origin = output_origin(operands, tile);
  UNROLLED for (int r = 0; r < TM; r++) {
    UNROLLED for (int c = 0; c < TN; c++) {
      const int row = first_row + r * THREADS_DOWN;
      const int column = first_column + c * THREADS_ACROSS;
      if (row < tile.rows && column < tile.columns) {
        tile.weights[0].out[origin + (row * N + column)] = sums[r][c].high;
        operands.out_low[origin + (row * N + column)] = sums[r][c].low;
      }
    }
  }
}

} // namespace autotune
