// 8x8 simdgroup matrices, or fragments. A lane holds two adjacent elements of one row of each.
#pragma once
#include <metal_simdgroup_matrix>

namespace autotune {

METAL_FUNC int fragment_row(int lane) {
  return ((lane >> 2) & 4) | ((lane >> 1) & 3);
}

METAL_FUNC int fragment_column(int lane) {
  return ((lane >> 1) & 4) | ((lane & 1) << 1);
}

// The lane that holds an element.
METAL_FUNC int fragment_lane(int row, int column) {
  return ((row & 4) << 2) | ((column & 4) << 1) | ((row & 3) << 1) | ((column & 2) >> 1);
}

// This lane's elements of a * b + c. All 32 lanes must call it together.
METAL_FUNC float2 multiply_add(float2 a, float2 b, float2 c) {
  metal::simdgroup_matrix<float, 8, 8> left;
  metal::simdgroup_matrix<float, 8, 8> right;
  metal::simdgroup_matrix<float, 8, 8> before;
  metal::simdgroup_matrix<float, 8, 8> after;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(before.thread_elements()) = c;
  simdgroup_multiply_accumulate(after, left, right, before);
  return reinterpret_cast<thread float2&>(after.thread_elements());
}

} // namespace autotune
