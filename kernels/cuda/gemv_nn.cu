// TOKENS rows times a dense KxN weight in float32 arithmetic.
//
// A thread owns 16 bytes of columns. LANES threads lie side by side along N, and the rest of the
// block's WARPS share K, each taking UNROLL neighbouring rows at a time.
#include "columns.cuh"

// `WIDE` is whether every row of the weight, and x, can be read 16 bytes at a time.
template <int COUNT, bool WIDE>
DEVICE void accumulate(float (&sums)[TOKENS][RUN], const Call& call, const Tile& tile) {
  constexpr int X_BYTES = COUNT * ELEMENT_BYTES;
  constexpr int X_WIDTH = WIDE ? widest(X_BYTES, X_ROW_BYTES) : ELEMENT_BYTES;
  const Weight& weight = tile.sides[0];
  const int column = tile.row(threadIdx.x % LANES * (RUN / 2), 0);
  const int present = max(0, min(RUN, weight.n - column)) * ELEMENT_BYTES;
#pragma unroll 1
  for (int first = threadIdx.x / LANES * COUNT; first < K; first += 32 * WARPS / LANES * COUNT) {
    Run runs[COUNT];
#pragma unroll
    for (int u = 0; u < COUNT; ++u) {
      const char* from = weight.values + (Offset(first + u) * weight.n + column) * ELEMENT_BYTES;
      runs[u] = load<16, WIDE ? 16 : ELEMENT_BYTES, true>(
          from, K % COUNT == 0 || first + u < K ? present : 0);
    }
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      const Offset byte = Offset(first) * ELEMENT_BYTES;
      const Words<X_BYTES> x =
          load<X_BYTES, X_WIDTH>(call.x + token * X_ROW_BYTES + byte,
                                 bytes_left<X_BYTES, X_ROW_BYTES, K % COUNT == 0>(byte));
#pragma unroll
      for (int u = 0; u < COUNT; ++u) {
#pragma unroll
        for (int e = 0; e < RUN; ++e) {
          sums[token][e] =
              __fmaf_rn(element_at(runs[u].at, e), element_at(x.at, u), sums[token][e]);
        }
      }
    }
  }
}

KERNEL(32 * WARPS) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const Tile tile = find_tile(call, blockIdx.x, LANES * RUN / 2);
  float sums[TOKENS][RUN] = {};
  if (n0 % RUN == 0 && is_aligned(call.x) && tile.aligned()) {
    accumulate<UNROLL, true>(sums, call, tile);
  } else {
    accumulate<least(UNROLL, 2), false>(sums, call, tile);
  }
  add_and_store<LANES, WARPS, 1, RUN / 2>(sums, call, tile);
}
