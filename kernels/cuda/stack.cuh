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

// The weights of shared experts follow the stacks among the inputs, and take the last two places
// of a `Call`.
#define EACH_SHARED(F) IF(WITH_SHARED)(F(2) IF(SECOND_WEIGHT)(F(3)))
#define STACK_INPUTS const char* x EACH_WEIGHT(WEIGHT_INPUTS) EACH_SHARED(WEIGHT_INPUTS) RESIDUAL_INPUT

// The same call, with the shared weights in the place of the stacks.
DEVICE Call with_shared(Call call) {
#pragma unroll
  for (int i = 0; i <= SECOND_WEIGHT; ++i) {
    const Weight& shared = call.weights[2 + i];
    call.weights[i].values = shared.values;
    call.weights[i].scales = shared.scales, call.weights[i].biases = shared.biases;
  }
  return call;
}
