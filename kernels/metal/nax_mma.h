// The matrix units of the M5 and later, which MLX calls NAX, through Metal 4's matmul2d.
// A fragment is 16x16. A lane holds four adjacent elements of one of its lines, and then the same
// four of the line 8 further on. Apple does not promise that layout, so nax_probe.metal checks it.
#pragma once
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#include "common.h"

namespace autotune {

METAL_FUNC int nax_line(int lane) {
  return ((lane >> 2) & 4) | ((lane >> 1) & 3);
}

// Where along its lines a lane's four elements begin.
METAL_FUNC int nax_offset(int lane) {
  return (lane & 8) | ((lane & 1) << 2);
}

// Adds the product of one fragment and two that lie side by side to two fragments of sums, whose
// lines are rows. An operand's lines run along K, or else across it. All 32 lanes must call it.
template <bool LEFT_ALONG_K, bool RIGHT_ALONG_K, typename U>
METAL_FUNC void nax_multiply_add(thread float* sums, const thread U* left, const thread U* right) {
  constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
      16,
      32,
      16,
      !LEFT_ALONG_K,
      RIGHT_ALONG_K,
      true, // Relaxed precision, which only float32 operands would feel.
      mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> product;
  auto a = product.template get_left_input_cooperative_tensor<U, U, float>();
  auto b = product.template get_right_input_cooperative_tensor<U, U, float>();
  // On macOS 27 a variable's type carries its address space, which this getter refuses.
  auto c = product.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(a)>,
      metal::remove_addrspace_t<decltype(b)>,
      float>();
  UNROLLED for (short i = 0; i < 8; i++) {
    a[i] = left[i];
  }
  UNROLLED for (short i = 0; i < 16; i++) {
    b[i] = right[i];
    c[i] = sums[i];
  }
  product.run(a, b, c);
  UNROLLED for (short i = 0; i < 16; i++) {
    sums[i] = c[i];
  }
}

} // namespace autotune
