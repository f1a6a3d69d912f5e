// Simdgroup matrices filled straight from device memory: no staging, and no wait in the loop.
//
// Neither the order of K nor that of the columns matters to a product, so both are chosen to make
// each lane's reads contiguous. In the i-th product of a step, position p along a fragment's K
// stands for k = p * VECTOR + i, and a lane's 2 * ACROSS columns are adjacent in the weight.
#include "simdgroup_tile.h"
#include "split_k.h"

namespace autotune {

constant constexpr int STEP = 8 * VECTOR;
static_assert(TILE_ROWS == 8 * DOWN && TILE_COLUMNS == 8 * ACROSS, "the fragments cover the tile");
static_assert(SPLIT == 1 || PARTIAL_SUMS * 4 <= STAGING_BYTES, "the partials fit");

template <bool WHOLE>
METAL_FUNC void add_step(
    thread Fragments& sums, thread float* squares, const thread TileViews& views, int lane, int k) {
  const int row = fragment_row(lane);
  const int pair = fragment_column(lane);
  Block<2 * ACROSS> block;
  load_block<WHOLE>(block, views, pair * ACROSS, k + row * VECTOR);
  UNROLLED for (int piece = 0; piece < VECTOR; piece += PIECE) {
    DenseRun<PIECE> runs[DOWN][2];
    UNROLLED for (int down = 0; down < DOWN; down++) {
      UNROLLED for (int j = 0; j < 2; j++) {
        load<WHOLE>(runs[down][j], views.x, 8 * down + row, k + (pair + j) * VECTOR + piece);
      }
    }
    DenseRun<PIECE> norm_weight[2];
    UNROLLED for (int j = 0; j < (NORM ? 2 : 0); j++) {
      load<WHOLE>(norm_weight[j], views.norm_weight, 0, k + (pair + j) * VECTOR + piece);
    }
    if (!WHOLE) {
      // Guarded loads part the lanes, and a matrix product needs them all.
      simdgroup_barrier(mem_flags::mem_none);
    }
    UNROLLED for (int i = 0; i < PIECE; i++) {
      float2 inputs[DOWN];
      UNROLLED for (int down = 0; down < DOWN; down++) {
        inputs[down] = float2(element<float>(runs[down][0], i), element<float>(runs[down][1], i));
        if (NORM) {
          squares[down] = fma(inputs[down].x, inputs[down].x, squares[down]);
          squares[down] = fma(inputs[down].y, inputs[down].y, squares[down]);
          inputs[down] *=
              PLUS_OFFSET(float2(element<float>(norm_weight[0], i), element<float>(norm_weight[1], i)));
        }
      }
      UNROLLED for (int part = 0; part < PARTS; part++) {
        float2 weights[ACROSS];
        UNROLLED for (int across = 0; across < ACROSS; across++) {
          weights[across] = float2(
              weight_at(block, part, 2 * across, piece + i),
              weight_at(block, part, 2 * across + 1, piece + i));
        }
        multiply_add(sums, part, inputs, weights);
      }
    }
  }
}

METAL_FUNC void scale_row(thread Fragments& sums, int down, float factor) {
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int across = 0; across < ACROSS; across++) {
      sums.at[part][down][across] *= float2(factor);
    }
  }
}

METAL_FUNC void compute_tile(
    const thread Operands& operands, threadgroup float* staging, uint3 group, int simd, int lane) {
  const Tile tile = split_k_tile(operands, group, simd);
  Fragments sums;
  clear(sums);
  float squares[DOWN] = {0.0f};
  if (tile.rows > 0) {
    const TileViews views = tile_views(operands, tile);
    int k = simd % SPLIT * STEP;
    if (views.wide) {
      for (; k + STEP <= K; k += SPLIT * STEP) {
        add_step<true>(sums, squares, views, lane, k);
      }
    }
    for (; k < K; k += SPLIT * STEP) {
      add_step<false>(sums, squares, views, lane, k);
    }
  }

  const int row = fragment_row(lane);
  const int column = fragment_column(lane) * ACROSS;
  UNROLLED for (int down = 0; down < (NORM ? DOWN : 0); down++) {
    // The four lanes that hold one row differ in these two bits.
    squares[down] += simd_shuffle_xor(squares[down], ushort(1));
    squares[down] += simd_shuffle_xor(squares[down], ushort(8));
    if (SPLIT == 1) {
      scale_row(sums, down, inverse_rms(squares[down]));
    } else if (column == 0) {
      staging[square_index(simd, 8 * down + row)] = squares[down];
    }
  }
  if (SPLIT == 1) {
    store_fragments<8, 2>(operands, tile, sums, row, column);
    return;
  }
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int down = 0; down < DOWN; down++) {
      UNROLLED for (int c = 0; c < 2 * ACROSS; c++) {
        staging[partial_index(simd, part, 8 * down + row, column + c)] =
            sums.at[part][down][c / 2][c % 2];
      }
    }
  }
  split_k_reduce(operands, tile, staging, simd, lane);
}

} // namespace autotune
