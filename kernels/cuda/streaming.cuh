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

// What one lane holds of its rows, for CHUNKS chunks.
template <int CHUNKS, bool ALIGNED>
struct Step {
  static constexpr int DEPTH = CHUNKS * CHUNK;
  static constexpr bool EXACT = K % DEPTH == 0;
  // All four lanes of a row load all its scales at once: L1 serves one row a cycle however few.
  static constexpr int SCALES = cdiv(DEPTH, GROUP_SIZE) * SCALE_BYTES;
  static constexpr int SCALE_WIDTH = ALIGNED ? widest(SCALES, SCALE_ROW_BYTES) : SCALE_BYTES;
  static constexpr int WIDTH = ALIGNED ? widest(RUN_BYTES, ROW_BYTES) : WORD_BYTES;
  static constexpr int X_WIDTH = ALIGNED ? widest(16, X_ROW_BYTES) : ELEMENT_BYTES;

  Run runs[CHUNKS][TILES][2];
  Words<SCALES> scales[TILES][2], biases[TILES][2];

  DEVICE void fetch(const Tile& tile, int step) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Weight& weight = tile.sides[side];
        const Offset row = tile.readable_row(8 * i + lane / 4, side);
        if constexpr (QUANTIZED) {
          const Offset byte = Offset(step * DEPTH / GROUP_SIZE) * SCALE_BYTES;
          const Offset at = row * SCALE_ROW_BYTES + byte;
          const int present = bytes_left<SCALES, SCALE_ROW_BYTES, EXACT>(byte);
          scales[i][side] = load<SCALES, SCALE_WIDTH>(weight.scales + at, present);
          if constexpr (AFFINE)
            biases[i][side] = load<SCALES, SCALE_WIDTH>(weight.biases + at, present);
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          const Offset byte =
              Offset(step * CHUNKS * 4 + lane % 4) * RUN_BYTES + chunk * 4 * RUN_BYTES;
          runs[chunk][i][side] =
              load<RUN_BYTES, WIDTH, true>(weight.values + row * ROW_BYTES + byte,
                                           bytes_left<RUN_BYTES, ROW_BYTES, EXACT>(byte));
        }
      }
    }
  }

  // This lane's scale for a chunk, in both halves of a word.
  static DEVICE unsigned own_scale(const Words<SCALES>& words, int chunk) {
    const int word = chunk * CHUNK / GROUP_SIZE * SCALE_BYTES / 4;
    const int byte = (chunk * CHUNK + threadIdx.x % 4 * RUN) / GROUP_SIZE * SCALE_BYTES - 4 * word;
    const unsigned next = words.at[least(word + 1, cdiv(SCALES, 4) - 1)];
    return permute(words.at[word], next, byte * 0x1111u + (SCALE_BYTES - 1) * 0x1010u);
  }

  template <class Rows>
  DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, int step) const {
    const int lane = threadIdx.x % 32;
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
      multiply_chunk(sums, runs[chunk], scalings, [&](int j, int piece) {
        const Offset byte = Offset(step * CHUNKS * 4 + lane % 4) * X_RUN_BYTES +
                            (chunk * 4 * X_RUN_BYTES + piece * 16);
        return rows.template read<X_WIDTH>(j, byte, bytes_left<16, X_ROW_BYTES, EXACT>(byte));
      });
    }
  }
};

template <int CHUNKS, bool ALIGNED, class Rows>
DEVICE void sweep(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, const Tile& tile,
                  int step) {
  constexpr int STEPS = cdiv(K, CHUNKS * CHUNK);
  Step<CHUNKS, ALIGNED> even, odd;
  if constexpr (AHEAD && ALIGNED) {
    if (step < STEPS) even.fetch(tile, step);
#pragma unroll 1
    for (; step < STEPS; step += 2 * WARPS) {
      if (step + WARPS < STEPS) odd.fetch(tile, step + WARPS);
      even.multiply(sums, rows, step);
      if (step + WARPS >= STEPS) break;
      if (step + 2 * WARPS < STEPS) even.fetch(tile, step + 2 * WARPS);
      odd.multiply(sums, rows, step + WARPS);
    }
  } else {
#pragma unroll 1
    for (; step < STEPS; step += WARPS) {
      even.fetch(tile, step);
      even.multiply(sums, rows, step);
    }
  }
}

// Adds this warp's share of the product. `part` is its place among the WARPS that share K.
template <class Rows>
DEVICE void accumulate(float (&sums)[TILES][TOKEN_TILES][4], const Rows& rows, const Tile& tile,
                       int part, bool aligned) {
  if (aligned) {
    sweep<UNROLL, true>(sums, rows, tile, part);
  } else {
    sweep<1, false>(sums, rows, tile, part);
  }
}
