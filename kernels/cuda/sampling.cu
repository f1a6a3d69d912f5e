// The two launches of common/sampling.h. Each row of the grid takes one row of log-probabilities.
#include "attention_hardware.cuh"
#include "elements.cuh"

#define GLOBAL
#define SHARED
#define UNROLLED _Pragma("unroll")
#undef INFINITY
#define INFINITY __uint_as_float(0x7f800000u)
#undef FLT_MAX
#define FLT_MAX __uint_as_float(0x7f7fffffu)

DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE unsigned bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(unsigned bits) { return __uint_as_float(bits); }
DEVICE int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }
DEVICE int count_lanes(unsigned lanes) { return __popc(lanes); }
DEVICE void sync_block() { __syncthreads(); }

DEVICE float rounded(float value) {
  const unsigned word = FLOAT32 ? bits_of(value) : round_to_halves(value, value);
  return element_at(&word, 0);
}

DEVICE float warp_sum(float value) {
  UNROLLED for (int mask = 16; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}

DEVICE float warp_max(float value) {
  UNROLLED for (int mask = 16; mask; mask /= 2) value = larger(value, from_lane_xor(value, mask));
  return value;
}

#include "../common/sampling.h"

#if SUMMARIZE
KERNEL(32 * WARPS)
KERNEL_NAME(const Element* logprobs, float* summaries) {
  const Offset row = blockIdx.y;
  summarize(logprobs + row * VOCABULARY, summaries + row * 2 * SEGMENTS,
            blockIdx.x * WARPS + warp_index(), threadIdx.x % 32);
}
#else
KERNEL(32 * WARPS)
KERNEL_NAME(const Element* logprobs, const float* summaries, Element* out, float top_p,
            float log_min_p, float top_k) {
  const Offset row = blockIdx.y;
  filter_row(logprobs + row * VOCABULARY, summaries + row * 2 * SEGMENTS, out + row * VOCABULARY,
             reinterpret_cast<float*>(shared_memory()), top_p, log_min_p, top_k, blockIdx.x,
             gridDim.x, warp_index(), threadIdx.x % 32);
}
#endif
