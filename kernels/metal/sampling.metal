// Says in Metal what common/sampling.h needs. A warp is a simdgroup, and a block a threadgroup.
#include "common.h"

#define DEVICE METAL_FUNC
#define GLOBAL device
#define SHARED threadgroup

namespace autotune {

typedef T Element;
constant constexpr int WARPS = SIMDGROUPS;

DEVICE float read_element(const device T* from) { return float(*from); }
DEVICE T to_element(float value) { return T(value); }
DEVICE float rounded(float value) { return float(T(value)); }
DEVICE float two_to_the(float x) { return metal::exp2(x); }
DEVICE float larger(float a, float b) { return metal::fmax(a, b); }
DEVICE uint bits_of(float value) { return as_type<uint>(value); }
DEVICE float float_of(uint bits) { return as_type<float>(bits); }
DEVICE float warp_sum(float value) { return simd_sum(value); }
DEVICE float warp_max(float value) { return simd_max(value); }
DEVICE int first_lane(uint lanes) { return int(metal::ctz(lanes)); }
DEVICE int count_lanes(uint lanes) { return int(metal::popcount(lanes)); }
DEVICE void sync_block() { threadgroup_barrier(mem_flags::mem_threadgroup); }

DEVICE uint lanes_where(bool condition) {
  const uint lane = simd_prefix_exclusive_sum(1u);
  return simd_sum(uint(condition) << lane);
}

#include "../common/sampling.h"

} // namespace autotune
