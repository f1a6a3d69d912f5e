// Reading a quantized weight, whose lines run along K, or with transpose=False along N.
#pragma once
#include "dequantize.h"

namespace autotune {

// One tile's `count` columns, from `first` on. `wide` says whether 16-byte loads are allowed.
struct PackedMatrix {
  const device uint* words;
  const device Scale* scales;
  const device T* offsets;
  int first;
  int count;
  bool wide;
};

template <int WIDTH, int LENGTH, typename Index>
METAL_FUNC void fetch_run(
    thread PackedRun<LENGTH>& run, const thread PackedMatrix& matrix, Index word, Index group) {
  fetch<uint, LENGTH * BITS / 32, WIDTH>(run.words, matrix.words + word);
  run.scale = matrix.scales[group];
  if (AFFINE) {
    run.offset = matrix.offsets[group];
  }
}

// As for a dense matrix. A line is whole groups, so a run lies wholly inside it or wholly past it.
template <bool WHOLE, int LENGTH>
METAL_FUNC void load(
    thread PackedRun<LENGTH>& run, const thread PackedMatrix& matrix, int outer, int k) {
  constexpr int WORDS = LENGTH * BITS / 32;
  constexpr int WIDTH = !WHOLE ? 1 : WORDS % 4 == 0 ? 4 : WORDS % 2 == 0 ? 2 : 1;
  run.scale = Scale(0);
  run.offset = T(0);
  if (WHOLE || k < K) {
    if (W_ALONG_K) {
      const int column = RAGGED_COLUMNS ? min(outer, matrix.count - 1) : outer;
      const int word = column * (K * BITS / 32) + int(uint(k) / uint(LENGTH)) * WORDS;
      fetch_run<WIDTH>(run, matrix, word, column * (K / GROUP) + int(uint(k) / uint(GROUP)));
    } else {
      const bool outside = RAGGED_COLUMNS && outer >= matrix.count;
      const uint column = uint(matrix.first + (outside ? 0 : outer));
      const long word = long(k) * (N * BITS / 32) + long(column / uint(LENGTH)) * WORDS;
      fetch_run<WIDTH>(run, matrix, word, long(k) * (N / GROUP) + long(column / uint(GROUP)));
    }
  } else {
    UNROLLED for (int i = 0; i < WORDS; i++) {
      run.words[i] = 0u;
    }
  }
}

} // namespace autotune
