// The instructions that attention needs beside those of the products. All exist from 8.0.
#pragma once
#include "hardware.cuh"

// Four 8x8 matrices of halves from shared memory, as `mma` takes them. Lanes 8i to 8i + 7 give
// the addresses of the rows of matrix i.
template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&to)[4], const char* row) {
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(row));
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// The compiler cannot tell by itself that all the lanes of a warp agree on this.
DEVICE int warp_index() {
  return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);
}

DEVICE float two_to_the(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float inverse_root(float x) {
  return rsqrtf(x);
}

// These two are within a millionth, for angles of a few turns at most.
DEVICE float near_sine(float angle) {
  return __sinf(angle);
}

DEVICE float near_cosine(float angle) {
  return __cosf(angle);
}

// Adds one, after all that this block wrote before its last barrier, and before all that it reads
// after its next. Gives what the counter held.
DEVICE unsigned long long count_in_order(unsigned long long* counter) {
  unsigned long long before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
               : "=l"(before)
               : "l"(counter)
               : "memory");
  return before;
}

// Reads what another block of this launch wrote, which L1 may not have seen.
DEVICE float4 read_coherent(const float* from) {
  float4 result;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(result.x), "=f"(result.y), "=f"(result.z), "=f"(result.w)
               : "l"(from)
               : "memory");
  return result;
}
