// What becomes of a finished sum, in every kernel: bias, activation, gate, residual, one rounding.
#pragma once
#include "tile.h"

namespace autotune {

METAL_FUNC float silu(float y) {
  return y / (1.0f + metal::precise::exp(-y));
}

// Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
METAL_FUNC float gelu(float y) {
  const float z = metal::abs(y) * 0.70710678f;
  const float t = 1.0f / fma(0.3275911f, z, 1.0f);
  float series = fma(1.061405429f, t, -1.453152027f);
  series = fma(series, t, 1.421413741f);
  series = fma(series, t, -0.284496736f);
  series = fma(series, t, 0.254829592f);
  const float tail = 0.5f * series * t * metal::precise::exp(-z * z);
  return y * (y < 0.0f ? tail : 1.0f - tail);
}

// 0.5 * (1 + tanh(u)) is the sigmoid of 2 * u, which neither cancels nor gives inf / inf.
METAL_FUNC float gelu_tanh(float y) {
  return y / (1.0f + metal::precise::exp(-1.5957691216f * y * fma(0.044715f * y, y, 1.0f)));
}

// `sums` holds one sum for each part. `row` and `column` count from the tile's corner, and a
// position outside the output is dropped.
METAL_FUNC void epilogue(
    const thread Operands& operands,
    const thread Tile& tile,
    int row,
    int column,
    const thread float* sums) {
  if (row >= tile.rows || column >= tile.columns) {
    return;
  }
  const int width = tile.weights[0].width;
  if (PARTITIONS > 1) {
    device float* partials = operands.out_partials + partial_origin(operands, tile);
    UNROLLED for (int part = 0; part < PARTS; part++) {
      partials[row * N + part * width + column] = sums[part];
    }
    return;
  }
  float biased[PARTS];
  UNROLLED for (int part = 0; part < PARTS; part++) {
    biased[part] = sums[part];
    if (BIAS) {
      biased[part] += static_cast<float>(tile.weights[part].bias[tile.column + column]);
    }
  }
  float y = biased[0];
  if (CLAMPED) {
    // gpt-oss's gate. Comparisons, unlike min and max, keep a NaN.
    const float up = biased[PARTS - 1];
    y = y > 7.0f ? 7.0f : y;
    y = y / (1.0f + metal::precise::exp(-1.702f * y));
    biased[PARTS - 1] = (up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up) + 1.0f;
  } else if (RELU) {
    // Unlike max, this keeps a NaN, as MLX does.
    y = y < 0.0f ? 0.0f : y;
  } else if (GELU) {
    y = gelu(y);
  } else if (GELU_TANH) {
    y = gelu_tanh(y);
  } else if (SILU) {
    y = silu(y);
  }
  if (GATED) {
    y *= biased[PARTS - 1];
  }
  const long at = output_origin(operands, tile) + (row * width + column);
  if (RESIDUAL) {
    y += static_cast<float>(operands.residual[at]);
  }
  tile.weights[0].out[at] = static_cast<T>(y);
}

} // namespace autotune
