// Reading a dense operand. Its "outer" axis is the one that is not K: x's rows, a weight's columns.
#pragma once
#include "common.h"

namespace autotune {

// One tile's share of an operand: `count` outer positions, and all of K.
// ALONG_K: K is the contiguous axis. RAGGED: `count` may be less than the tile.
// WIDEST: the most elements in one load. `wide` says whether such loads are allowed.
template <bool ALONG_K, bool RAGGED, int WIDEST>
struct DenseMatrix {
  const device T* values;
  int pitch;
  int count;
  bool wide;
};

// Elements that are adjacent in memory.
template <int LENGTH>
struct DenseRun {
  T elements[LENGTH];
};

// Points `matrix` at outer positions `first` to `first + count` of `size`.
template <int TILE, bool ALONG_K, bool RAGGED, int WIDEST>
METAL_FUNC void view_dense(
    thread DenseMatrix<ALONG_K, RAGGED, WIDEST>& matrix,
    const device T* values,
    int size,
    int batch,
    int first,
    int count) {
  matrix.pitch = ALONG_K ? int(K) : size;
  matrix.values = values + long(batch) * size * K + long(first) * (ALONG_K ? int(K) : 1);
  matrix.count = count;
  matrix.wide = is_aligned(values, WIDEST * int(sizeof(T))) && matrix.pitch % WIDEST == 0 &&
      (ALONG_K || count == TILE);
}

// Reads the run that starts at (outer, k). WHOLE promises a `wide` matrix and a run that ends by K;
// without it, whatever lies past K reads as zero. Sums past `count` are never stored, so those
// positions may read as anything.
template <bool WHOLE, int LENGTH, bool ALONG_K, bool RAGGED, int WIDEST>
METAL_FUNC void load(
    thread DenseRun<LENGTH>& run,
    const thread DenseMatrix<ALONG_K, RAGGED, WIDEST>& matrix,
    int outer,
    int k) {
  const device T* source = matrix.values;
  int valid = K - k;
  if constexpr (ALONG_K) {
    source += (RAGGED ? min(outer, matrix.count - 1) : outer) * matrix.pitch + k;
    if (K % LENGTH == 0) {
      // One test then serves the whole run.
      valid = k < K ? LENGTH : 0;
    }
  } else {
    source += long(k) * matrix.pitch + outer;
    valid = k < K ? matrix.count - outer : 0;
  }
  if constexpr (WHOLE) {
    fetch<T, LENGTH, (LENGTH < WIDEST ? LENGTH : WIDEST)>(run.elements, source);
  } else {
    UNROLLED for (int i = 0; i < LENGTH; i++) {
      run.elements[i] = T(0);
      if (i < valid) {
        run.elements[i] = source[i];
      }
    }
  }
}

template <typename U, int LENGTH>
METAL_FUNC U element(const thread DenseRun<LENGTH>& run, int i) {
  return static_cast<U>(run.elements[i]);
}

} // namespace autotune
