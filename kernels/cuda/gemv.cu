// TOKENS rows times NxK weights in float32 arithmetic, for every dtype and format.
//
// A warp owns PAIRS pairs of weight rows, and its lanes read neighbouring runs, UNROLL at a time.
// WK warps share those rows along K, and a block holds WN such groups.
#include "columns.cuh"

template <int COUNT, bool ALIGNED>
DEVICE void accumulate(float (&sums)[TOKENS][2 * PAIRS], const Call& call, const Tile& tile) {
  constexpr int STRIDE = 32 * WK;
  constexpr bool EXACT = K % (COUNT * STRIDE * RUN) == 0;
  constexpr int WIDTH = ALIGNED ? widest(RUN_BYTES, ROW_BYTES) : WORD_BYTES;
  constexpr int X_WIDTH = ALIGNED ? widest(X_RUN_BYTES, X_ROW_BYTES) : ELEMENT_BYTES;
  const int first_pair = threadIdx.x / STRIDE * PAIRS;
#pragma unroll 1
  for (int first = threadIdx.x % STRIDE; first < cdiv(K, RUN); first += COUNT * STRIDE) {
    Run runs[COUNT][2 * PAIRS];
    FloatScaling scalings[COUNT][2 * PAIRS] = {};
#pragma unroll
    for (int u = 0; u < COUNT; ++u) {
      const Offset run = first + u * STRIDE;
      const int present = bytes_left<RUN_BYTES, ROW_BYTES, EXACT>(run * RUN_BYTES);
#pragma unroll
      for (int r = 0; r < 2 * PAIRS; ++r) {
        const Weight& weight = tile.sides[r % 2];
        const Offset row = tile.readable_row(first_pair + r / 2, r % 2);
        runs[u][r] = load<RUN_BYTES, WIDTH, true>(weight.values + row * ROW_BYTES + run * RUN_BYTES,
                                                  present);
        if constexpr (QUANTIZED) {
          const auto scale = [&](const char* array) {
            const Offset at = row * SCALE_ROW_BYTES + run * RUN / GROUP_SIZE * SCALE_BYTES;
            return load<SCALE_BYTES, SCALE_BYTES>(array + at, present).at[0];
          };
          scalings[u][r] = float_scaling(scale(weight.scales), AFFINE ? scale(weight.biases) : 0);
        }
      }
    }
#pragma unroll
    for (int u = 0; u < COUNT; ++u) {
#pragma unroll
      for (int piece = 0; piece < X_RUN_BYTES / 16; ++piece) {
        const Offset byte = Offset(first + u * STRIDE) * X_RUN_BYTES + piece * 16;
#pragma unroll
        for (int token = 0; token < TOKENS; ++token) {
          const Words<16> x = load<16, X_WIDTH>(call.x + token * X_ROW_BYTES + byte,
                                                bytes_left<16, X_ROW_BYTES, EXACT>(byte));
#pragma unroll
          for (int e = 0; e < 16 / ELEMENT_BYTES; ++e) {
#pragma unroll
            for (int r = 0; r < 2 * PAIRS; ++r) {
              const float w =
                  weight_at(runs[u][r], piece * (16 / ELEMENT_BYTES) + e, scalings[u][r]);
              sums[token][r] = __fmaf_rn(w, element_at(x.at, e), sums[token][r]);
            }
          }
        }
      }
    }
  }
}

KERNEL(32 * WK * WN) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const Tile tile = find_tile(call, blockIdx.x, WN * PAIRS);
  float sums[TOKENS][2 * PAIRS] = {};
  if (is_aligned(call.x) && tile.aligned()) {
    accumulate<UNROLL, true>(sums, call, tile);
  } else {
    accumulate<1, false>(sums, call, tile);
  }
  add_and_store<1, WK, WN, PAIRS>(sums, call, tile);
}
