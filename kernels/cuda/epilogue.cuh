// What every kernel does with its sums: bias, activation, residual, one rounding, the store.
#pragma once
#include "arguments.cuh"

DEVICE float activate(float y) {
  if constexpr (RELU) return y < 0.0f ? 0.0f : y;  // Not fmaxf, which would hide a NaN.
  if constexpr (RELU2) return y < 0.0f ? 0.0f : y * y;
  if constexpr (GELU) return 0.5f * y * (1.0f + erff(y * 0.70710678f));
  // y times the logistic function of twice tanh's argument, which is the same and cancels nothing.
  if constexpr (GELU_TANH) return y / (1.0f + expf(-1.59576912f * (y + 0.044715f * y * y * y)));
  if constexpr (SILU) return y / (1.0f + expf(-y));
  return y;
}

// Finishes one pair of the tile for one token. What lies outside the output is dropped.
DEVICE void store_pair(const Call& call, const Tile& tile, int token, int pair, float2 sums) {
  const int n = tile.sides[0].n, column = tile.row(pair, 0);
  if (token >= call.m || column >= n) return;
  const bool two = !GATED && column + 1 < n;
  const Offset at = Offset(token) * n + column;
  if constexpr (WITH_BIAS) {
    sums.x += read_element(tile.sides[0].bias + column);
    sums.y += read_element(tile.sides[1].bias + tile.readable_row(pair, 1));
  }
  float first = activate(sums.x) * (GATED ? sums.y : 1.0f), second = activate(sums.y);
  if constexpr (CLAMPED) {
    // gpt-oss's gate. Comparisons, unlike fminf and fmaxf, keep a NaN.
    const float gate = sums.x > 7.0f ? 7.0f : sums.x;
    const float up = sums.y > 7.0f ? 7.0f : sums.y < -7.0f ? -7.0f : sums.y;
    first = gate / (1.0f + expf(-1.702f * gate)) * (up + 1.0f);
  }
  if constexpr (WITH_RESIDUAL) {
    first += read_element(call.residual + at);
    second += read_element(call.residual + at + two);
  }
  Element* out = tile.sides[0].out + at;
  if (!FLOAT32 && two && is_aligned(out, 4)) {
    *reinterpret_cast<unsigned*>(out) = round_to_halves(first, second);
  } else {
    out[0] = to_element(first);
    if (two) out[1] = to_element(second);
  }
}
