// Few rows, held in registers. Each lane multiplies COLUMNS columns of the weight into every row of
// the tile, so a weight is read and unpacked once for all of them. LANES lanes share K.
#pragma once
#include "split_k.h"

namespace autotune {

constant constexpr int ACROSS = 32 / LANES;
constant constexpr int STRIDE = SPLIT * LANES * VECTOR;
static_assert(TILE_COLUMNS == ACROSS * COLUMNS, "the lanes cover the tile");
static_assert(PARTIAL_SUMS * 4 <= STAGING_BYTES, "the partials fit");

struct Sums {
  float at[PARTS][TILE_ROWS][COLUMNS];
  float squares[TILE_ROWS];
};

// Adds one block's products to `sums`. If FACTORED, it multiplies the bare codes and scales each
// column's total afterwards, which for one or two rows is less work than scaling every code.
template <bool WHOLE, int SPAN>
METAL_FUNC void add_block(
    thread Sums& sums, const thread Block<SPAN>& block, const thread TileViews& views, int k) {
  Sums unscaled = {};
  float totals[TILE_ROWS] = {0.0f};
  UNROLLED for (int piece = 0; piece < VECTOR; piece += PIECE) {
    DenseRun<PIECE> inputs[TILE_ROWS];
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
      load<WHOLE>(inputs[row], views.x, row, k + piece);
    }
    DenseRun<PIECE> norm_weight;
    if (NORM) {
      load<WHOLE>(norm_weight, views.norm_weight, 0, k + piece);
    }
    UNROLLED for (int i = 0; i < PIECE; i++) {
      UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        float input = element<float>(inputs[row], i);
        if (NORM) {
          sums.squares[row] = fma(input, input, sums.squares[row]);
          input *= PLUS_OFFSET(element<float>(norm_weight, i));
        }
        totals[row] += input;
        UNROLLED for (int part = 0; part < PARTS; part++) {
          UNROLLED for (int c = 0; c < SPAN; c++) {
            if constexpr (FACTORED) {
              thread float& sum = unscaled.at[part][row][c];
              sum = fma(input, code(block.runs[part][c], piece + i), sum);
            } else {
              thread float& sum = sums.at[part][row][c];
              sum = fma(input, weight_at(block, part, c, piece + i), sum);
            }
          }
        }
      }
    }
  }
  if constexpr (FACTORED) {
    UNROLLED for (int part = 0; part < PARTS; part++) {
      UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int c = 0; c < SPAN; c++) {
          thread float& sum = sums.at[part][row][c];
          sum = add_scaled(sum, block.runs[part][c], unscaled.at[part][row][c], totals[row]);
        }
      }
    }
  }
}

// Takes STEPS blocks at a time while the last of them starts at or before `last`, and returns the
// first k left over. All their loads are issued before any is used, to hide the memory's latency.
template <bool WHOLE, int STEPS>
METAL_FUNC int k_loop(
    thread Sums& sums, const thread TileViews& views, int column, int k, int last) {
  for (; k + (STEPS - 1) * STRIDE <= last; k += STEPS * STRIDE) {
    Block<COLUMNS> blocks[STEPS];
    UNROLLED for (int s = 0; s < STEPS; s++) {
      load_block<WHOLE>(blocks[s], views, column, k + s * STRIDE);
    }
    UNROLLED for (int s = 0; s < STEPS; s++) {
      add_block<WHOLE>(sums, blocks[s], views, k + s * STRIDE);
    }
  }
  return k;
}

// Adds up the LANES lanes that share a column.
METAL_FUNC float sum_over_k(float sum) {
  if (LANES == 32) {
    return simd_sum(sum);
  }
  UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
    sum += simd_shuffle_xor(sum, ushort(W_ALONG_K ? distance : distance * ACROSS));
  }
  return sum;
}

// Adjacent lanes follow the weight's contiguous axis, so together they read whole cache lines.
METAL_FUNC int turn_of(int lane) {
  return W_ALONG_K ? lane % LANES : lane / ACROSS;
}

METAL_FUNC int column_of(int lane) {
  return (W_ALONG_K ? lane / LANES : lane % ACROSS) * COLUMNS;
}

// This lane's share of a tile's sums.
METAL_FUNC Sums lane_sums(
    const thread Operands& operands, const thread Tile& tile, int simd, int lane) {
  const int column = column_of(lane);
  Sums sums = {};
  if (tile.rows > 0) {
    const TileViews views = tile_views(operands, tile);
    int k = (simd % SPLIT * LANES + turn_of(lane)) * VECTOR;
    if (views.wide) {
      k = k_loop<true, UNROLL>(sums, views, column, k, K - VECTOR);
      if (UNROLL > 1 && K % (UNROLL * STRIDE) != 0) {
        k = k_loop<true, 1>(sums, views, column, k, K - VECTOR);
      }
    }
    k_loop<false, 1>(sums, views, column, k, K - 1);
  }
  return sums;
}

// Adds up the lanes' shares, and stores the tile. Every thread of the threadgroup must call it.
METAL_FUNC void reduce_lanes(
    const thread Operands& operands,
    const thread Tile& tile,
    const thread Sums& sums,
    threadgroup float* staging,
    int simd,
    int lane) {
  const int turn = turn_of(lane);
  const int column = column_of(lane);
  simdgroup_barrier(mem_flags::mem_none);
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        const float sum = sum_over_k(sums.at[part][row][c]);
        if (turn == 0) {
          staging[partial_index(simd, part, row, column + c)] = sum;
        }
      }
    }
  }
  UNROLLED for (int row = 0; row < (NORM ? TILE_ROWS : 0); row++) {
    const float squares = sum_over_k(sums.squares[row]);
    if (lane == 0) {
      staging[square_index(simd, row)] = squares;
    }
  }
  split_k_reduce(operands, tile, staging, simd, lane);
}

} // namespace autotune
