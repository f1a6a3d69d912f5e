// Norms and rotates one head in one simdgroup. Each lane takes a pair of its elements at a time.
#pragma once
#include "common.h"

namespace autotune {

METAL_FUNC float normed(Line<T> x, Line<T> norm, int i, float inverse) {
  const float value = float(x.first[i * x.step]);
  return NORM ? value * inverse * PLUS_OFFSET(float(norm.first[i * norm.step])) : value;
}

// `out` is anything that has a `put`. All 32 lanes must call it together.
template <typename Target>
METAL_FUNC void rotate_head(
    Target out, Line<T> x, Line<T> norm, Line<float> freqs, int position, int lane) {
  float inverse = 0.0f;
  if (NORM) {
    float squares = 0.0f;
    for (int i = lane; i < HEAD_SIZE; i += 32) {
      const float value = float(x.first[i * x.step]);
      squares += value * value;
    }
    inverse = metal::precise::rsqrt(simd_sum(squares) / float(HEAD_SIZE) + EPSILON);
  }

  for (int pair = lane; pair < DIMS / 2; pair += 32) {
    const int first = TRADITIONAL ? 2 * pair : pair, second = first + (TRADITIONAL ? 1 : DIMS / 2);
    const float a = normed(x, norm, first, inverse), b = normed(x, norm, second, inverse);
    // A distant position makes thousands of turns, where the fast functions lose the angle.
    const float divisor = freqs.first[pair * freqs.step];
    const float angle = metal::precise::divide(float(position), divisor);
    const float sine = metal::precise::sin(angle), cosine = metal::precise::cos(angle);
    put(out, first, T(GAIN * (a * cosine - b * sine)));
    put(out, second, T(GAIN * (a * sine + b * cosine)));
  }
  for (int i = DIMS + lane; i < HEAD_SIZE; i += 32) {
    put(out, i, T(normed(x, norm, i, inverse)));
  }
}

} // namespace autotune
