// Barriers and the functions that move values between the lanes of a simdgroup.
#include <sim/calls.h>

extern "C" {
int sim_lane();
void sim_threadgroup_barrier(int fences);
void sim_simdgroup_barrier(int fences);
void sim_shuffle(void* value, int size, SimSource source, int operand);
float sim_reduce_float(float value, SimOperator op, SimSpan span);
long sim_reduce_integer(long value, SimOperator op, SimSpan span);
}

namespace metal {

enum class mem_flags {
  mem_none = 0,
  mem_device = SIM_FENCE_DEVICE,
  mem_threadgroup = SIM_FENCE_THREADGROUP,
};
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags flags) { sim_threadgroup_barrier(int(flags)); }
inline void simdgroup_barrier(mem_flags flags) { sim_simdgroup_barrier(int(flags)); }

// Metal's simd functions take no bool, bfloat or 64-bit type. MLX's preamble adds some.
template <typename T>
constexpr constant bool sim_crosses_lanes =
    __is_arithmetic(T) && sizeof(T) <= 4 && !is_same_v<T, bool> && !is_same_v<T, bfloat>;
template <typename T, int N>
constexpr constant bool sim_crosses_lanes<vec<T, N>> = sim_crosses_lanes<T>;
template <typename T>
using sim_lane_value = enable_if_t<sim_crosses_lanes<T>, T>;

#define SIM_SHUFFLE(name, source)                              \
  template <typename T>                                        \
  SIM_UNCHECKED sim_lane_value<T> name(T value, ushort operand) { \
    sim_shuffle(&value, sizeof(T), source, operand);           \
    return value;                                              \
  }
SIM_SHUFFLE(simd_shuffle, SIM_LANE)
SIM_SHUFFLE(simd_broadcast, SIM_LANE)
SIM_SHUFFLE(simd_shuffle_down, SIM_DOWN)
SIM_SHUFFLE(simd_shuffle_up, SIM_UP)
SIM_SHUFFLE(simd_shuffle_xor, SIM_XOR)
SIM_SHUFFLE(simd_shuffle_rotate_down, SIM_ROTATE_DOWN)
SIM_SHUFFLE(simd_shuffle_rotate_up, SIM_ROTATE_UP)

template <typename T>
T sim_reduce(T value, SimOperator op, SimSpan span) {
  if constexpr (sim_width<T> > 1) {
    for (int i = 0; i < sim_width<T>; i++) value[i] = sim_reduce(value[i], op, span);
    return value;
  } else if constexpr (is_integral_v<T>) {
    return T(sim_reduce_integer(value, op, span));
  } else {
    return T(sim_reduce_float(value, op, span));
  }
}

#define SIM_REDUCTION(name, op, span)   \
  template <typename T>                 \
  sim_lane_value<T> name(T value) {     \
    return sim_reduce(value, op, span); \
  }
SIM_REDUCTION(simd_sum, SIM_SUM, SIM_ALL)
SIM_REDUCTION(simd_product, SIM_PRODUCT, SIM_ALL)
SIM_REDUCTION(simd_max, SIM_MAX, SIM_ALL)
SIM_REDUCTION(simd_min, SIM_MIN, SIM_ALL)
SIM_REDUCTION(simd_prefix_inclusive_sum, SIM_SUM, SIM_INCLUSIVE)
SIM_REDUCTION(simd_prefix_exclusive_sum, SIM_SUM, SIM_EXCLUSIVE)
SIM_REDUCTION(simd_prefix_inclusive_product, SIM_PRODUCT, SIM_INCLUSIVE)
SIM_REDUCTION(simd_prefix_exclusive_product, SIM_PRODUCT, SIM_EXCLUSIVE)
SIM_REDUCTION(quad_sum, SIM_SUM, SIM_QUAD)

inline bool simd_any(bool test) { return simd_max(int(test)); }
inline bool simd_all(bool test) { return simd_min(int(test)); }

// Named by MLX's preamble and not simulated: a kernel that calls one fails to link.
template <typename T>
sim_lane_value<T> simd_shuffle_and_fill_up(T value, T filling, ushort delta);

} // namespace metal

ushort __metal_simd_shuffle_and_fill_up(ushort, ushort, ushort, ushort);
ushort __metal_simd_shuffle_and_fill_down(ushort, ushort, ushort, ushort);
float __metal_simd_xor(float);

#define __metal_get_simdgroup_size(type) SIM_LANES
#define __metal_get_thread_index_in_simdgroup(type) sim_lane()
#define __metal_simd_broadcast metal::simd_broadcast
#define __metal_simd_shuffle metal::simd_shuffle
#define __metal_simd_shuffle_down metal::simd_shuffle_down
#define __metal_simd_shuffle_up metal::simd_shuffle_up
#define __metal_simd_shuffle_xor metal::simd_shuffle_xor
#define __metal_simd_shuffle_rotate_down metal::simd_shuffle_rotate_down
#define __metal_simd_shuffle_rotate_up metal::simd_shuffle_rotate_up
#define __metal_simd_sum metal::simd_sum
#define __metal_simd_product metal::simd_product
#define __metal_simd_max metal::simd_max
#define __metal_simd_min metal::simd_min
#define __metal_simd_prefix_inclusive_sum metal::simd_prefix_inclusive_sum
#define __metal_simd_prefix_exclusive_sum metal::simd_prefix_exclusive_sum
#define __metal_simd_prefix_inclusive_product metal::simd_prefix_inclusive_product
#define __metal_simd_prefix_exclusive_product metal::simd_prefix_exclusive_product
