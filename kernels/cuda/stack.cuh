// Weights that are stacks of matrices: one for each expert, or for each head of a batch.
#pragma once
#include "arguments.cuh"

// Whether x and the stacks start on 16 bytes. Every matrix's rows are then aligned as the first's.
DEVICE bool stacks_aligned(const Call& call) {
  return is_aligned(call.x) && find_tile(call, 0, 1).aligned();
}

// The same call, on one matrix of each stack.
DEVICE Call with_matrix(Call call, int matrix) {
#pragma unroll
  for (int i = 0; i <= SECOND_WEIGHT; ++i) {
    Weight& weight = call.weights[i];
    const Offset rows = Offset(matrix) * weight.n;
    weight.values += rows * ROW_BYTES;
    if constexpr (SCALED) weight.scales += rows * SCALE_ROW_BYTES;
    if constexpr (AFFINE) weight.biases += rows * SCALE_ROW_BYTES;
  }
  return call;
}

// An expert has a bias of its own, where a batch shares one.
DEVICE Call with_expert(Call call, int expert) {
  if constexpr (WITH_BIAS) {
#pragma unroll
    for (int i = 0; i <= SECOND_WEIGHT; ++i)
      call.weights[i].bias += Offset(expert) * call.weights[i].n;
  }
  return with_matrix(call, expert);
}
