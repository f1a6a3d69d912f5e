// Runs a short program of elementwise steps and RMSNorms: see ops/rowwise/problem.py. A threadgroup
// takes THREADS x EACH columns of one row, which is the whole row if there is a norm. The kernel's
// body calls `read_row` for each array, `run_step` for each step, and then `write_row`.
#include "common.h"

namespace autotune {

enum Operator {
  NUMBER, CAST, NEGATIVE, SQUARE, SIGMOID, TANH, NORM,
  WEIGHTED_NORM, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM
};

// A thread's row, and the first of its columns, which lie THREADS apart.
struct Place {
  long row;
  int column;
};

template <int WIDE>
METAL_FUNC float rounded(float value) {
  return WIDE ? value : static_cast<float>(static_cast<T>(value));
}

// MLX passes a short array as a `constant` pointer, and any other as a `device` one.
template <int PER_ROW, int LENGTH, int START, int STRIDE, typename Pointer>
METAL_FUNC void read_row(thread float* value, Pointer array, Place place) {
  const long first = (PER_ROW ? place.row * LENGTH : long(0)) + START;
  UNROLLED for (int i = 0; i < EACH; i++) {
    const int column = min(place.column + i * THREADS, int(WIDTH) - 1);
    value[i] = static_cast<float>(array[first + column * STRIDE]);
  }
}

// Each step has its own `shares`, so one barrier is enough.
METAL_FUNC float inverse_rms(
    const thread float* x, float epsilon, threadgroup float* shares, int worker) {
  float squares = 0.0f;
  UNROLLED for (int i = 0; i < EACH; i++) {
    squares += worker + i * THREADS < WIDTH ? x[i] * x[i] : 0.0f;
  }
  squares = simd_sum(squares);
  if (worker % 32 == 0) {
    shares[worker / 32] = squares;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  UNROLLED for (int other = 0; other < SIMDGROUPS; other++) {
    total += shares[other];
  }
  return metal::precise::rsqrt(total / float(WIDTH) + epsilon);
}

// For a norm, `number` is the inverse of the row's root mean square.
template <int OPERATOR, int WIDE>
METAL_FUNC float apply(float a, float b, float number) {
  switch (OPERATOR) {
    case NUMBER: return number;
    case NEGATIVE: return -a;
    case SQUARE: return a * a;
    case SIGMOID: return 1.0f / (1.0f + metal::precise::exp(-a));
    case TANH: return metal::precise::tanh(a);
    case NORM: return a * number;
    case WEIGHTED_NORM: return rounded<WIDE>(a * number) * b;
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    // Unlike max and min, these keep a NaN, as MLX does.
    case MAXIMUM: return metal::isnan(a) || a > b ? a : b;
    case MINIMUM: return metal::isnan(a) || a < b ? a : b;
    default: return a;
  }
}

template <int OPERATOR, int WIDE, uint BITS>
METAL_FUNC void run_step(
    thread float* value,
    const thread float* first,
    const thread float* second,
    threadgroup float* shares,
    Place place) {
  float number = as_type<float>(uint(BITS));
  if (OPERATOR == NORM || OPERATOR == WEIGHTED_NORM) {
    number = inverse_rms(first, number, shares, place.column);
  }
  UNROLLED for (int i = 0; i < EACH; i++) {
    value[i] = rounded<WIDE>(apply<OPERATOR, WIDE>(first[i], second[i], number));
  }
}

METAL_FUNC void write_row(const thread float* value, device Result* out, Place place) {
  UNROLLED for (int i = 0; i < EACH; i++) {
    const int column = place.column + i * THREADS;
    if (column < WIDTH) {
      out[place.row * WIDTH + column] = static_cast<Result>(value[i]);
    }
  }
}

} // namespace autotune
