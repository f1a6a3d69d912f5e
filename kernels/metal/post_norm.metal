// Adds the RMSNorm of each row to a residual. A threadgroup takes one row.
#include "common.h"

namespace autotune {

METAL_FUNC void add_normed(const device T* x, const device T* weight, const device T* residual,
                           device T* out, threadgroup float* shares, long row, int simd, int lane) {
  const long first = row * WIDTH;
  float squares = 0.0f;
  for (int i = 32 * simd + lane; i < WIDTH; i += THREADS) {
    const float value = float(x[first + i]);
    squares += value * value;
  }
  squares = simd_sum(squares);
  if (lane == 0) {
    shares[simd] = squares;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  UNROLLED for (int other = 0; other < SIMDGROUPS; other++) {
    total += shares[other];
  }
  const float inverse = metal::precise::rsqrt(total / float(WIDTH) + EPSILON);
  for (int i = 32 * simd + lane; i < WIDTH; i += THREADS) {
    const float normed = float(x[first + i]) * inverse * PLUS_OFFSET(float(weight[i]));
    out[first + i] = T(float(residual[first + i]) + normed);
  }
}

} // namespace autotune
