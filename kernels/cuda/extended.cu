// MxK times KxN on (high, low) pairs of float32, with every rounding error carried along.
//
// A block of 16x16 threads computes 16 TM by 16 TN outputs, BK deep at a time. The _rn
// intrinsics are never fused or reordered, which the error terms depend on.
#include "elements.cuh"

constexpr int SIDE = 16, BM = SIDE * TM, BN = SIDE * TN;

// a + b exactly, as a rounded sum and its error (Knuth's two-sum).
DEVICE float2 two_sum(float a, float b) {
  const float sum = __fadd_rn(a, b), from_b = __fsub_rn(sum, a);
  return {sum, __fadd_rn(__fsub_rn(a, __fsub_rn(sum, from_b)), __fsub_rn(b, from_b))};
}

// low times low, 2^-48 of the product, is below what the result can hold.
DEVICE void add_product(float2& total, float2 a, float2 b) {
  const float product = __fmul_rn(a.x, b.x);
  const float rest = __fmaf_rn(a.y, b.x, __fmaf_rn(a.x, b.y, __fmaf_rn(a.x, b.x, -product)));
  const float2 sum = two_sum(total.x, product);
  total = {sum.x, __fadd_rn(total.y, __fadd_rn(sum.y, rest))};
}

// The pair at `at`, renormalised: a caller's low part need not be the smaller by 2^24.
DEVICE float2 read_pair(const float* high, const float* low, Offset at, bool present) {
  return present ? two_sum(read_element(high + at), read_element(low + at)) : float2{};
}

KERNEL(SIDE* SIDE)
KERNEL_NAME(const float* x, const float* w, const float* w_low, const float* x_low, float* high,
            float* low, int m, int n) {
  // One more column spreads the transposed stores over the banks.
  auto* left = reinterpret_cast<float2(*)[BM + 1]>(shared_memory());
  auto* right = reinterpret_cast<float2(*)[BN]>(left + BK);
  const int token_blocks = cdiv(m, BM);
  const int first_row = blockIdx.x % token_blocks * BM,
            first_column = blockIdx.x / token_blocks * BN;
  const int down = threadIdx.x / SIDE, across = threadIdx.x % SIDE;
  float2 totals[TM][TN] = {};
  for (int first = 0; first < K; first += BK) {
    for (int index = threadIdx.x; index < BM * BK; index += SIDE * SIDE) {
      const int row = first_row + index / BK, k = first + index % BK;
      left[index % BK][index / BK] = read_pair(x, x_low, Offset(row) * K + k, row < m && k < K);
    }
    for (int index = threadIdx.x; index < BK * BN; index += SIDE * SIDE) {
      const int k = first + index / BN, column = first_column + index % BN;
      right[index / BN][index % BN] =
          read_pair(w, w_low, Offset(k) * n + column, k < K && column < n);
    }
    __syncthreads();
#pragma unroll 2
    for (int k = 0; k < BK; ++k) {
#pragma unroll
      for (int t = 0; t < TM * TN; ++t) {
        add_product(totals[t / TN][t % TN], left[k][t / TN * SIDE + down],
                    right[k][t % TN * SIDE + across]);
      }
    }
    // Left to grow, the low part would gather rounding errors of its own.
#pragma unroll
    for (int t = 0; t < TM * TN; ++t) {
      float2& total = totals[t / TN][t % TN];
      total = two_sum(total.x, total.y);
    }
    __syncthreads();
  }
#pragma unroll
  for (int t = 0; t < TM * TN; ++t) {
    const int row = first_row + t / TN * SIDE + down,
              column = first_column + t % TN * SIDE + across;
    if (row >= m || column >= n) continue;
    high[Offset(row) * n + column] = totals[t / TN][t % TN].x;
    low[Offset(row) * n + column] = totals[t / TN][t % TN].y;
  }
}
