// The asynchronous tensor-core instructions, which only sm_90a has. The four warps of a group
// issue each together.
#pragma once
#include "hardware.cuh"

#define SUMS_8(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_32(j) SUMS_8(j), SUMS_8(j + 1), SUMS_8(j + 2), SUMS_8(j + 3)

// Starts sums (16xWIDE for each warp) += a (16x16) times b. Each 8 columns of the sums, and a, lie
// in the lanes as for `mma`. b's columns are rows of a slab, from byte `at` of `panel` on.
DEVICE void start_product(float (*sums)[4], const unsigned (&a)[4], const char* panel, int at) {
  // In units of 16 bytes: the address, and 64 from each 8 rows to the next. Then the swizzle.
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(panel)) / 16 % 0x4000;
  const unsigned long long b = (address + at / 16) | 64ull << 32 | 1ull << 62;
#if WIDE == 64
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF_NAME "." HALF_NAME
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
               "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : SUMS_32(0), SUMS_32(4)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#else
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." HALF_NAME "." HALF_NAME
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
               "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, "
               "%34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, "
               "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
               "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
               : SUMS_32(0), SUMS_32(4), SUMS_32(8), SUMS_32(12)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#endif
}

// Lets products read these registers, which the compiler must by then have written.
template <int COUNT>
DEVICE void open_products(unsigned (&a)[2][COUNT][4]) {
#pragma unroll
  for (int i = 0; i < 8 * COUNT; ++i) asm volatile("" : "+r"(a[i % 2][i / 8][i / 2 % 4]));
  asm volatile("wgmma.fence.sync.aligned;");
}

DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;");
}

// Waits until at most PENDING of the committed groups of products are unfinished.
template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
}

// Waits for every product, and keeps the compiler from reading the sums any sooner.
template <int DOWN, int ACROSS>
DEVICE void finish_products(float (&all)[DOWN][ACROSS][4]) {
  wait_for_products<0>();
#pragma unroll
  for (auto& sums : all) {
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) asm volatile("" : SUMS_8(j));
  }
}

// Products read shared memory by another path than the one that this thread wrote it by.
DEVICE void show_shared_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// `__syncthreads`, for warps that come to it from different code.
DEVICE void meet_block() {
  asm volatile("barrier.sync 0;" ::: "memory");
}

// Each thread of this group keeps COUNT registers, and leaves the rest to the block.
template <int COUNT>
DEVICE void lend_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Waits until the block can bring each thread of this group up to COUNT registers.
template <int COUNT>
DEVICE void borrow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
