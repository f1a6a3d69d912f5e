// What attention needs of Hopper's tensor cores beside hopper.cuh, which must come first.
#pragma once
#include "hardware.cuh"

// `start_product`, where b's rows are 16 rows of a slab, and its columns that slab's 64.
DEVICE void start_row_product(float (*sums)[4], const unsigned (&a)[4], const char* panel, int at) {
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(panel)) / 16 % 0x4000;
  const unsigned long long b = (address + at / 16) | 64ull << 16 | 64ull << 32 | 1ull << 62;
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF_NAME "." HALF_NAME
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
               "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : SUMS_32(0), SUMS_32(4)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// `open_products`, for sums that other instructions have written too.
template <int COUNT, int ACROSS>
DEVICE void open_products(unsigned (&a)[COUNT][4], float (&sums)[ACROSS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * COUNT; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
#pragma unroll
  for (int j = 0; j < ACROSS; ++j) asm volatile("" : SUMS_8(j));
  asm volatile("wgmma.fence.sync.aligned;");
}
