// An RMSNorm before a few-token product. x meets the norm's weight as it is read, and a token's sums
// are divided by its root mean square at the end, so the norm takes no pass of its own.
#pragma once
#include "streaming.cuh"

// Each warp's share of each token's sum of squares, after the buffer of `gather_sums`.
DEVICE float* square_sums(int warp) {
  constexpr int SUMS_BYTES = 512 * WARPS * TILES * TOKEN_TILES;
  static_assert(SUMS_BYTES + 32 * WARPS * TOKEN_TILES <= SHARED_BYTES, "it must be provided");
  return reinterpret_cast<float*>(shared_memory() + SUMS_BYTES) + warp * 8 * TOKEN_TILES;
}

// The diagonal of x times its own transpose: two instructions, where plain arithmetic takes sixteen.
DEVICE void add_squares(float (&squares)[4], const Words<16>& x) {
  mma(squares, {x.at[0], 0, x.at[1], 0}, x.at[0], x.at[1]);
  mma(squares, {x.at[2], 0, x.at[3], 0}, x.at[2], x.at[3]);
}

// With `one_token`, each group of four lanes holds a part of the same token's.
DEVICE void share_squares(const float (&squares)[TOKEN_TILES][4], bool one_token = false) {
  const int lane = threadIdx.x % 32, token = lane / 4;
#pragma unroll
  for (int j = 0; j < TOKEN_TILES; ++j) {
    const bool diagonal = lane % 4 == token / 2;
    float own = !diagonal ? 0.0f : token % 2 ? squares[j][1] : squares[j][0];
    for (int mask = 1; mask < 32 && one_token; mask *= 2) own += from_lane_xor(own, mask);
    if (diagonal) square_sums(threadIdx.x / 32)[8 * j + token] = own;
  }
  __syncthreads();
}

DEVICE float inverse_rms(int token) {
  float total = 0.0f;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) total += square_sums(warp)[token];
  return 1.0f / sqrtf(total / K + __uint_as_float(NORM_EPSILON_BITS));
}

// In float16, x times the weight could overflow, so x is first brought near unit size, exactly.
DEVICE float early_factor(float inverse) {
  if constexpr (BFLOAT16) return 1.0f;
  return ldexpf(1.0f, ilogbf(fminf(inverse, 32768.0f)));
}

struct NormedRows {
  AdjacentRows rows;
  const char* weight;
  mutable float squares[TOKEN_TILES][4];
  unsigned early[TOKEN_TILES];

  DEVICE void begin() {
    if constexpr (BFLOAT16) return;
    const int lane = threadIdx.x % 32;
    for (Offset first = threadIdx.x / 32 * 64; first < X_ROW_BYTES; first += 64 * WARPS) {
      const Offset byte = first + lane % 4 * 16;
      const int present = bytes_left<16, X_ROW_BYTES, false>(byte);
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j) {
        const bool wide = X_ROW_BYTES % 16 == 0 && is_aligned(rows.x);
        add_squares(squares[j], wide ? rows.fetch<16>(j, byte, present)
                                     : rows.fetch<ELEMENT_BYTES>(j, byte, present));
      }
    }
    share_squares(squares);
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
      const float factor = early_factor(inverse_rms(8 * j + lane / 4));
      early[j] = round_to_halves(factor, factor);
    }
  }

  struct Fetched {
    Words<16> x, scale;
  };

  template <int WIDTH>
  DEVICE Fetched fetch(int j, Offset byte, int present) const {
    return {rows.fetch<WIDTH>(j, byte, present), load<16, WIDTH>(weight + byte, present)};
  }

  DEVICE Words<16> finish(int j, const Fetched& fetched) const {
    Words<16> x = fetched.x;
    const Words<16> scale = PLUS_OFFSET(fetched.scale);
    if constexpr (BFLOAT16) add_squares(squares[j], x);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (!BFLOAT16) x.at[i] = fma_halves(x.at[i], early[j], MINUS_ZERO);
      x.at[i] = fma_halves(x.at[i], scale.at[i], MINUS_ZERO);
    }
    return x;
  }

  DEVICE void end(bool aligned) const {
    if constexpr (BFLOAT16) share_squares(squares, INTEGERS && aligned);
  }

  static DEVICE float2 normalised(int token, float2 sums) {
    const float inverse = inverse_rms(token), factor = inverse / early_factor(inverse);
    return {sums.x * factor, sums.y * factor};
  }
};
