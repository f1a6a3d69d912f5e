// Adds 1 to a norm's weight, and rounds the sum to an Element as MLX's own addition does.
// Only a kernel with a unit offset has this file, or the calls of it (autotune/backends/sources.py).
#pragma once
#include "elements.cuh"

DEVICE float PLUS_OFFSET(float weight) {
  if constexpr (FLOAT32) return weight + 1.0f;
  const unsigned sum = round_to_halves(weight + 1.0f, 0.0f);
  return element_at(&sum, 0);
}

// Half-precision weights, two in each instruction.
DEVICE Words<16> PLUS_OFFSET(Words<16> weights) {
  constexpr unsigned ONES = BFLOAT16 ? 0x3f803f80u : 0x3c003c00u;
#pragma unroll
  for (int i = 0; i < 4; ++i) weights.at[i] = fma_halves(weights.at[i], ONES, ONES);
  return weights;
}
