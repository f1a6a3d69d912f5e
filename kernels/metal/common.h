// Every kernel is compiled after a block of constants that describes its problem and parameters
// (autotune/families/metal/launch.py). The namespace keeps our names from Metal's and MLX's.
#pragma once

// Each kernel file defines `compute_tile`, which body.metal calls. In all of them `simd` is the
// simdgroup's index in its threadgroup, and `lane` the thread's index in its simdgroup.

// An array stays in registers only if every index into it is known when compiling.
#define UNROLLED _Pragma("clang loop unroll(full)")

namespace autotune {

constant constexpr int THREADS = 32 * SIMDGROUPS;

// A dense view can start at any element of its buffer.
template <typename U>
METAL_FUNC bool is_aligned(const device U* address, int bytes) {
  return reinterpret_cast<ulong>(address) % ulong(bytes) == 0;
}

// Elements that lie `step` apart.
template <typename U>
struct Line {
  const device U* first;
  long step;
};

// Copies COUNT elements in loads of WIDTH, to which `source` must be aligned.
template <typename U, int COUNT, int WIDTH>
METAL_FUNC void fetch(thread U* elements, const device U* source) {
  static_assert(COUNT % WIDTH == 0, "a run is a whole number of loads");
  UNROLLED for (int i = 0; i < COUNT; i += WIDTH) {
    if constexpr (WIDTH == 1) {
      elements[i] = source[i];
    } else {
      const vec<U, WIDTH> loaded = *(const device vec<U, WIDTH>*)(source + i);
      UNROLLED for (int j = 0; j < WIDTH; j++) {
        elements[i + j] = loaded[j];
      }
    }
  }
}

} // namespace autotune
