// The loop of the few-token kernels: weights go straight from memory to the tensor cores' registers.
//
// A warp multiplies TILES x 16 weight rows by TOKEN_TILES x 8 tokens. WARPS of them take turns along
// K, UNROLL chunks at a time. With AHEAD, a warp asks for its next step before it multiplies the last.
#pragma once
#include "fragments.cuh"

// The first `count` rows from `x` on. Any other `Rows` has the same `read`.
struct AdjacentRows {
  const char* x;
  int count;

  // Sixteen bytes of this lane's token in token tile j, of which `present` lie before K.
  template <int WIDTH>
  DEVICE Words<16> read(int j, Offset byte, int present) const {
    const int lane = threadIdx.x % 32, token = 8 * j + lane / 4;
    return load<16, WIDTH>(x + token * X_ROW_BYTES + byte, token < count ? present : 0);
  }
};

// This lane's row of x in each token tile, or null.
struct ChosenRows {
  const char* rows[TOKEN_TILES];

  template <int WIDTH>
  DEVICE Words<16> read(int j, Offset byte, int present) const {
    return load<16, WIDTH>(in_registers(rows[j] + byte), rows[j] ? present : 0);
  }
};

// Where this lane's rows of a tile start.
struct RowStarts {
  const char *values[TILES][2], *scales[TILES][2], *biases[TILES][2];

  // Working them out in each step takes thirty instructions, but a second step or a norm leaves no
  // registers for them.
  static DEVICE const char* kept(const char* start) {
    return AHEAD || WITH_NORM ? start : in_registers(start);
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

  template <class Rows>
  DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, int step) const {
    const auto x_of = [&](int chunk) {
      return [&, chunk](int j, int piece) {
        const Offset byte = Offset(step * CHUNKS * 4 + threadIdx.x % 4) * X_RUN_BYTES +
                            (chunk * 4 * X_RUN_BYTES + piece * 16);
        return rows.template read<X_WIDTH>(j, byte, bytes_left<16, X_ROW_BYTES, EXACT>(byte));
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

// A warp's turns along K: whole steps of UNROLL chunks, and then one for each chunk that is left.
constexpr int WHOLE_STEPS = K / (UNROLL * CHUNK);
constexpr int TURNS = WHOLE_STEPS + cdiv(K, CHUNK) - WHOLE_STEPS * UNROLL;

// Adds every STRIDE-th turn from `turn` on, before `end`.
template <int STRIDE, class Rows>
DEVICE void add_turns(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, const Tile& tile,
                      int turn, int end, bool aligned) {
  const RowStarts starts = tile;
  const auto chunk_of = [](int turn) { return turn + least(turn, WHOLE_STEPS) * (UNROLL - 1); };
  if (!aligned) {
    Step<1, false> step;
#pragma unroll 1
    for (; turn < end; turn += STRIDE) {
#pragma unroll 1
      for (int chunk = chunk_of(turn); chunk < chunk_of(turn + 1); ++chunk) {
        step.fetch(starts, chunk);
        step.multiply(sums, rows, chunk);
      }
    }
    return;
  }
  // Loads without conditions save a quarter of the loop's instructions.
  const int whole = least(end, WHOLE_STEPS);
  Step<UNROLL, true, true> even, odd;
  if constexpr (AHEAD) {
    if (turn < whole) even.fetch(starts, turn);
#pragma unroll 1
    while (turn < whole) {
      if (turn + STRIDE < whole) odd.fetch(starts, turn + STRIDE);
      even.multiply(sums, rows, turn);
      if ((turn += STRIDE) >= whole) break;
      if (turn + STRIDE < whole) even.fetch(starts, turn + STRIDE);
      odd.multiply(sums, rows, turn);
      turn += STRIDE;
    }
  } else {
#pragma unroll 1
    for (; turn < whole; turn += STRIDE) {
      even.fetch(starts, turn);
      even.multiply(sums, rows, turn);
    }
  }
  if constexpr (TURNS > WHOLE_STEPS) {
    Step<1, true> last;
#pragma unroll 1
    for (; turn < end; turn += STRIDE) {
      last.fetch(starts, chunk_of(turn));
      last.multiply(sums, rows, chunk_of(turn));
    }
  }
}

// Adds this warp's share of the product. `part` is its place among the WARPS that share K.
template <class Rows>
DEVICE void accumulate(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, const Tile& tile,
                       int part, bool aligned) {
  add_turns<WARPS>(sums, rows, tile, part, TURNS, aligned);
}
