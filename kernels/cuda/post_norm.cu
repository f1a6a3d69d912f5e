// Adds the RMSNorm of each row to a residual. A block takes one row, and asks for all of its
// operands at once, so that it waits for memory only once.
#include "elements.cuh"

constexpr int THREADS = 32 * WARPS, EACH = cdiv(COLUMNS, THREADS);

KERNEL(THREADS)
KERNEL_NAME(const Element* x, const Element* weight, const Element* residual, Element* out) {
  const Offset row = Offset(blockIdx.x) * COLUMNS;
  float weighted[EACH], added[EACH], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int column = i * THREADS + threadIdx.x, at = min(column, COLUMNS - 1);
    const float value = read_element(x + row + at);
    weighted[i] = value * PLUS_OFFSET(read_element(weight + at)), added[i] = read_element(residual + row + at);
    squares += column < COLUMNS ? value * value : 0.0f;
  }
#pragma unroll
  for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
  float* const shares = reinterpret_cast<float*>(shared_memory());
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  __syncthreads();
  float total = 0.0f;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) total += shares[warp];
  const float inverse = 1.0f / sqrtf(total / COLUMNS + __uint_as_float(NORM_EPSILON_BITS));
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int column = i * THREADS + threadIdx.x;
    if (column < COLUMNS) out[row + column] = to_element(added[i] + weighted[i] * inverse);
  }
}
