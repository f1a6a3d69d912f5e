// Split-K inside a threadgroup, for kernels that read straight from device memory. SPLIT simdgroups
// share a tile and take turns along K. A threadgroup makes one or more tiles.
#pragma once
#include "epilogue.h"

namespace autotune {

constant constexpr int TILE_SUMS = TILE_ROWS * TILE_COLUMNS;
constant constexpr int PARTIAL_SUMS = SIMDGROUPS * (PARTS * TILE_SUMS + (NORM ? TILE_ROWS : 0));

// The weights that one lane holds: SPAN columns of each part, by VECTOR steps of K.
template <int SPAN>
struct Block {
  WeightRun<(W_ALONG_K ? VECTOR : SPAN)> runs[PARTS][W_ALONG_K ? SPAN : VECTOR];
};

template <bool WHOLE, int SPAN>
METAL_FUNC void load_block(
    thread Block<SPAN>& block, const thread TileViews& views, int column, int k) {
  constexpr int RUNS = W_ALONG_K ? SPAN : VECTOR;
  UNROLLED for (int part = 0; part < PARTS; part++) {
    UNROLLED for (int i = 0; i < RUNS; i++) {
      load<WHOLE>(
          block.runs[part][i],
          views.weights[part],
          column + (W_ALONG_K ? i : 0),
          k + (W_ALONG_K ? 0 : i));
    }
  }
}

template <int SPAN>
METAL_FUNC float weight_at(const thread Block<SPAN>& block, int part, int column, int k) {
  return element<float>(block.runs[part][W_ALONG_K ? column : k], W_ALONG_K ? k : column);
}

METAL_FUNC Tile split_k_tile(const thread Operands& operands, uint3 group, int simd) {
  return tile_at(operands, group.y * uint(SIMDGROUPS / SPLIT) + uint(simd / SPLIT), group.z);
}

// Where a simdgroup leaves its partial sum for `split_k_reduce`.
METAL_FUNC int partial_index(int simd, int part, int row, int column) {
  return (simd * PARTS + part) * TILE_SUMS + row * TILE_COLUMNS + column;
}

// With a NORM, x is only multiplied by its weight, and its squares are summed on the way. Each sum
// is then scaled by this, so the norm takes no pass of its own.
METAL_FUNC float inverse_rms(float squares) {
  return metal::precise::rsqrt(squares / float(K) + EPSILON);
}

// Where a simdgroup leaves its partial sum of a row's squares.
METAL_FUNC int square_index(int simd, int row) {
  return SIMDGROUPS * PARTS * TILE_SUMS + simd * TILE_ROWS + row;
}

// Adds up a tile's partial sums in a fixed order, and stores it. Every thread must call it.
METAL_FUNC void split_k_reduce(
    const thread Operands& operands,
    const thread Tile& tile,
    const threadgroup float* partials,
    int simd,
    int lane) {
  if (SPLIT > 1) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
  } else {
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
  const int member = simd % SPLIT;
  for (int i = member * 32 + lane; i < tile.rows * TILE_COLUMNS; i += SPLIT * 32) {
    const int row = i / TILE_COLUMNS;
    const int column = i % TILE_COLUMNS;
    float squares = 0.0f;
    UNROLLED for (int other = 0; other < (NORM ? SPLIT : 0); other++) {
      squares += partials[square_index(simd - member + other, row)];
    }
    float sums[PARTS];
    UNROLLED for (int part = 0; part < PARTS; part++) {
      sums[part] = 0.0f;
      UNROLLED for (int other = 0; other < SPLIT; other++) {
        sums[part] += partials[partial_index(simd - member + other, part, row, column)];
      }
      if (NORM) {
        sums[part] *= inverse_rms(squares);
      }
    }
    epilogue(operands, tile, row, column, sums);
  }
}

} // namespace autotune
