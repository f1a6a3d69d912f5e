// Adds 1 to a norm's weight, and rounds the sum to a T as MLX's own addition does.
// Only a kernel with a unit offset has this file, or the calls of it (autotune/backends/sources.py).
#pragma once

namespace autotune {

METAL_FUNC float PLUS_OFFSET(float weight) {
  return static_cast<float>(static_cast<T>(weight + 1.0f));
}

METAL_FUNC float2 PLUS_OFFSET(float2 weights) {
  return float2(PLUS_OFFSET(weights.x), PLUS_OFFSET(weights.y));
}

} // namespace autotune
