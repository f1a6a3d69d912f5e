// The arrays of a call, and which tile of the output an index stands for.
// A tile's origin is found in 64 bits. Offsets within a tile fit in 32, since no side is over 2^22.
#pragma once
#include "dense_loader.h"
#if AUTOTUNE_PACKED
#include "quantized_loader.h"
#endif

namespace autotune {

// A gated activation needs the same column of two weights in one thread.
constant constexpr int PARTS = GATED ? 2 : 1;

// The kernel's body fills in the fields that the problem has, and no others are read.
struct Weight {
  const device Stored* values;
  const device Scale* scales;
  const device T* biases;
  const device T* bias;
  const device T* low;
  device T* out;
  int width;
};

struct Operands {
  const device T* x;
  const device T* x_low;
  const device T* residual;
  const device T* norm_weight;
  const device float* partials;
  device float* out_partials;
  device T* out_low;
  Weight weights[WEIGHTS];
  int m;
};

// `rows` and `columns` count what lies inside the output; `rows` is not positive for an index past
// the last tile. `start` is the total width of the weights before this tile's.
struct Tile {
  Weight weights[PARTS];
  int batch;
  int partition;
  int start;
  int row;
  int column;
  int rows;
  int columns;
};

// Consecutive indices walk down a band of BAND tiles before moving right, so tiles that run
// together share their columns of the weight in the cache.
METAL_FUNC Tile tile_at(const thread Operands& operands, uint index, uint layer) {
  Tile tile;
  tile.batch = int(layer / uint(PARTITIONS));
  tile.partition = int(layer % uint(PARTITIONS));
  const uint strips = index / uint(BAND);
  tile.row = int(strips / uint(COLUMN_TILES) * uint(BAND) + index % uint(BAND)) * TILE_ROWS;
  tile.rows = min(int(TILE_ROWS), operands.m - tile.row);

  UNROLLED for (int part = 0; part < PARTS; part++) {
    tile.weights[part] = operands.weights[part];
  }
  const int column = int(strips % uint(COLUMN_TILES)) * TILE_COLUMNS;
  tile.column = column;
  tile.start = 0;
  // Each weight of a group begins on a new tile.
  int padded = 0;
  int start = 0;
  UNROLLED for (int i = PARTS; i < WEIGHTS; i++) {
    const int width = operands.weights[i - 1].width;
    padded += (width + TILE_COLUMNS - 1) / TILE_COLUMNS * TILE_COLUMNS;
    start += width;
    if (column >= padded) {
      tile.weights[0] = operands.weights[i];
      tile.column = column - padded;
      tile.start = start;
    }
  }
  tile.columns = TILE_COLUMNS;
  if (RAGGED_COLUMNS) {
    tile.columns = min(int(TILE_COLUMNS), tile.weights[0].width - tile.column);
  }
  return tile;
}

typedef DenseMatrix<X_ALONG_K, RAGGED_ROWS, X_WIDEST> InputMatrix;

#if AUTOTUNE_PACKED
typedef PackedMatrix WeightMatrix;
template <int LENGTH>
using WeightRun = PackedRun<LENGTH>;

METAL_FUNC void view_weight(thread WeightMatrix& matrix, const thread Tile& tile, int part) {
  const Weight weight = tile.weights[part];
  // Packed along N, a tile may begin inside a group, so its first column is kept apart.
  const long origin = (long(tile.batch) * weight.width + (W_ALONG_K ? tile.column : 0)) * K;
  matrix.words = weight.values + origin * BITS / 32;
  matrix.scales = weight.scales + origin / GROUP;
  matrix.offsets = weight.biases + (AFFINE ? origin / GROUP : long(0));
  matrix.first = tile.column;
  matrix.count = tile.columns;
  matrix.wide = is_aligned(weight.values, 16);
}
#else
typedef DenseMatrix<W_ALONG_K, RAGGED_COLUMNS, W_WIDEST> WeightMatrix;
template <int LENGTH>
using WeightRun = DenseRun<LENGTH>;

METAL_FUNC void view_weight(thread WeightMatrix& matrix, const thread Tile& tile, int part) {
  const Weight weight = tile.weights[part];
  view_dense<TILE_COLUMNS>(
      matrix, weight.values, weight.width, tile.batch, tile.column, tile.columns);
}
#endif

// What one tile multiplies. `norm_weight` has one row, and is set only if there is a NORM.
struct TileViews {
  InputMatrix x;
  InputMatrix norm_weight;
  WeightMatrix weights[PARTS];
  bool wide;
};

METAL_FUNC TileViews tile_views(const thread Operands& operands, const thread Tile& tile) {
  TileViews views;
  view_dense<TILE_ROWS>(views.x, operands.x, operands.m, tile.batch, tile.row, tile.rows);
  views.wide = views.x.wide;
  if (NORM) {
    view_dense<TILE_ROWS>(views.norm_weight, operands.norm_weight, 1, 0, 0, 1);
    views.wide = views.wide && views.norm_weight.wide;
  }
  UNROLLED for (int part = 0; part < PARTS; part++) {
    view_weight(views.weights[part], tile, part);
    views.wide = views.wide && views.weights[part].wide;
  }
  return views;
}

// Where a tile begins in an output of its weight's width.
METAL_FUNC long output_origin(const thread Operands& operands, const thread Tile& tile) {
  return (long(tile.batch) * operands.m + tile.row) * tile.weights[0].width + tile.column;
}

// Where a tile begins in the partial sums, which are (partition, batch, M, N).
METAL_FUNC long partial_origin(const thread Operands& operands, const thread Tile& tile) {
  const long layer = long(tile.partition) * BATCH + tile.batch;
  return (layer * operands.m + tile.row) * N + tile.start + tile.column;
}

} // namespace autotune
