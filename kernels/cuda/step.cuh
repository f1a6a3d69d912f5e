// One step of the few-token kernels' loop: what a lane holds of the weights, and where it finds x.
#pragma once
#include "fragments.cuh"

// The token whose x this lane reads. With INTEGERS there is one, which all lanes share.
DEVICE int lane_token() {
  return INTEGERS ? 0 : threadIdx.x % 32 / 4;
}

// Every kind of `Rows` gives x in two parts: `fetch` asks for it, and `finish` waits for it.
struct PlainRows {
  DEVICE Words<16> finish(int, const Words<16>& x) const { return x; }
};

// The first `count` rows from `x` on.
struct AdjacentRows : PlainRows {
  const char* x;
  int count;

  // Sixteen bytes of this lane's token in token tile j, of which `present` lie before K.
  template <int WIDTH>
  DEVICE Words<16> fetch(int j, Offset byte, int present) const {
    const int token = 8 * j + lane_token();
    return load<16, WIDTH>(x + token * X_ROW_BYTES + byte, token < count ? present : 0);
  }
};

// This lane's row of x in each token tile, or null.
struct ChosenRows : PlainRows {
  const char* rows[TOKEN_TILES];

  template <int WIDTH>
  DEVICE Words<16> fetch(int j, Offset byte, int present) const {
    return load<16, WIDTH>(in_registers(rows[j] + byte), rows[j] ? present : 0);
  }
};

// Where this lane's rows of a tile start.
struct RowStarts {
  const char *values[TILES][2], *scales[TILES][2], *biases[TILES][2];

  // Working them out in each step takes thirty instructions, but a second step or a norm leaves no
  // registers for them.
  static DEVICE const char* kept(const char* start) {
    return AHEAD || WITH_NORM || STAGES ? start : in_registers(start);
  }

  DEVICE RowStarts(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Weight& weight = tile.sides[side];
        const Offset row = tile.readable_row(8 * i + threadIdx.x % 32 / 4, side);
        values[i][side] = kept(weight.values + row * ROW_BYTES);
        if constexpr (QUANTIZED) scales[i][side] = kept(weight.scales + row * SCALE_ROW_BYTES);
        if constexpr (AFFINE) biases[i][side] = kept(weight.biases + row * SCALE_ROW_BYTES);
      }
    }
  }
};

// What one lane holds of its rows, for CHUNKS chunks. If EXACT, they all lie before K.
template <int CHUNKS, bool ALIGNED, bool EXACT = K % (CHUNKS * CHUNK) == 0>
struct Step {
  static constexpr int DEPTH = CHUNKS * CHUNK;
  // All four lanes of a row load all its scales at once: L1 serves one row a cycle however few.
  // Where rows are too poorly aligned for that to save loads, each lane loads only its own.
  static constexpr int ALL_SCALES = cdiv(DEPTH, GROUP_SIZE) * SCALE_BYTES;
  static constexpr int SCALE_WIDTH = ALIGNED ? widest(ALL_SCALES, SCALE_ROW_BYTES) : SCALE_BYTES;
  static constexpr bool OWN_SCALES = ALL_SCALES / SCALE_WIDTH > CHUNKS;
  using Scales = Words<OWN_SCALES ? 4 * CHUNKS : ALL_SCALES>;
  static constexpr int WIDTH = ALIGNED ? widest(RUN_BYTES, ROW_BYTES) : WORD_BYTES;
  static constexpr int X_WIDTH = ALIGNED ? widest(16, X_ROW_BYTES) : ELEMENT_BYTES;

  Run runs[CHUNKS][TILES][2];
  Scales scales[TILES][2], biases[TILES][2];

  static DEVICE Scales load_scales(const char* row, int step) {
    const Offset first = Offset(step * DEPTH / GROUP_SIZE) * SCALE_BYTES;
    if constexpr (OWN_SCALES) {
      Scales own;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const Offset byte = first + scale_byte(chunk);
        const int present = bytes_left<SCALE_BYTES, SCALE_ROW_BYTES, EXACT>(byte);
        own.at[chunk] = load<SCALE_BYTES, SCALE_BYTES>(row + byte, present).at[0];
      }
      return own;
    } else {
      const int present = bytes_left<ALL_SCALES, SCALE_ROW_BYTES, EXACT>(first);
      return load<ALL_SCALES, SCALE_WIDTH>(row + first, present);
    }
  }

  DEVICE void fetch(const RowStarts& starts, int step) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if constexpr (QUANTIZED) scales[i][side] = load_scales(starts.scales[i][side], step);
        if constexpr (AFFINE) biases[i][side] = load_scales(starts.biases[i][side], step);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          const Offset byte =
              Offset(step * CHUNKS * 4 + lane % 4) * RUN_BYTES + chunk * 4 * RUN_BYTES;
          runs[chunk][i][side] =
              load<RUN_BYTES, WIDTH, true>(starts.values[i][side] + byte,
                                           bytes_left<RUN_BYTES, ROW_BYTES, EXACT>(byte));
        }
      }
    }
  }

  // Where this lane's scale for a chunk lies among the step's.
  static DEVICE int scale_byte(int chunk) {
    constexpr bool WHOLE = CHUNK % GROUP_SIZE == 0;
    const int within = WHOLE ? threadIdx.x % 4 * RUN / GROUP_SIZE : 0;
    return (chunk * CHUNK / GROUP_SIZE + within) * SCALE_BYTES;
  }

  // This lane's scale for a chunk: one of two bytes in both halves of a word, or else its low byte.
  static DEVICE unsigned own_scale(const Scales& words, int chunk) {
    if constexpr (OWN_SCALES) {
      return SCALE_BYTES == 1 ? words.at[chunk] : words.at[chunk] * BOTH;
    } else {
      const int word = chunk * CHUNK / GROUP_SIZE * SCALE_BYTES / 4;
      const unsigned next = words.at[least(word + 1, cdiv(ALL_SCALES, 4) - 1)];
      const int byte = scale_byte(chunk) - 4 * word;
      return permute(words.at[word], next, byte * 0x1111u + (SCALE_BYTES - 1) * 0x1010u);
    }
  }

  // The same as a float, for affine weights.
  static DEVICE float own_float(const Scales& words, int chunk) {
    const unsigned both = own_scale(words, chunk);
    return element_at(&both, 0);
  }

  template <class Rows>
  DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, int step) const {
    const auto x_of = [&](int chunk) {
      return [&, chunk](int j, int piece) {
        const Offset byte = Offset(step * CHUNKS * 4 + threadIdx.x % 4) * X_RUN_BYTES +
                            (chunk * 4 * X_RUN_BYTES + piece * 16);
        const int present = bytes_left<16, X_ROW_BYTES, EXACT>(byte);
        return rows.finish(j, rows.template fetch<X_WIDTH>(j, byte, present));
      };
    };
    if constexpr (HAS_QUICK_WAY && ALIGNED && EXACT) {
      unsigned own[CHUNKS][TILES][2], all = 0;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row)
          all |= own[chunk][row / 2][row % 2] = own_scale(scales[row / 2][row % 2], chunk);
      }
      if (!lanes_where(needs_two_factors(all))) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
          multiply_quickly(sums, runs[chunk], own[chunk], x_of(chunk));
        return;
      }
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      HalfScaling scalings[TILES][2] = {};
      if constexpr (QUANTIZED) {
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row) {
          scalings[row / 2][row % 2] =
              half_scaling(own_scale(scales[row / 2][row % 2], chunk),
                           AFFINE ? own_scale(biases[row / 2][row % 2], chunk) : 0);
        }
      }
      multiply_chunk(sums, runs[chunk], scalings, x_of(chunk));
    }
  }
};
