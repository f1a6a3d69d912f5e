// Runs a short program of elementwise steps and RMSNorms: see ops/rowwise/problem.py. A block takes
// THREADS x EACH columns of one row, which is the whole row if there is a norm. The program is
// made of constants, so every value is a register.
#include "elements.cuh"

constexpr int THREADS = 32 * WARPS;

enum Operator {
  NUMBER, CAST, NEGATIVE, SQUARE, SIGMOID, TANH, NORM,
  WEIGHTED_NORM, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM
};

DEVICE int column_of(int i) {
  return (blockIdx.y * EACH + i) * THREADS + threadIdx.x;
}

template <bool WIDE>
DEVICE float rounded(float value) {
  if constexpr (WIDE || FLOAT32) return value;
  const unsigned bits = round_to_halves(value, value);
  return element_at(&bits, 0);
}

template <bool WIDE, bool PER_ROW, int LENGTH, int START, int STRIDE>
DEVICE void read(float (&value)[EACH], const char* array) {
  constexpr int BYTES = WIDE ? 4 : ELEMENT_BYTES;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const Offset row = PER_ROW ? Offset(blockIdx.x) * LENGTH : 0;
    const Offset at = row + START + min(column_of(i), COLUMNS - 1) * STRIDE;
    unsigned bits;
    read_global<BYTES, false>(&bits, array + at * BYTES);
    value[i] = WIDE ? __uint_as_float(bits) : element_at(&bits, 0);
  }
}

// Each step has its own `shares`, so one barrier is enough.
DEVICE float inverse_rms(const float (&x)[EACH], float epsilon, float* shares) {
  float squares = 0.0f, total = 0.0f;
#pragma unroll
  for (int i = 0; i < EACH; ++i) squares += column_of(i) < COLUMNS ? x[i] * x[i] : 0.0f;
#pragma unroll
  for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) total += shares[warp];
  return 1.0f / sqrtf(total / COLUMNS + epsilon);
}

// For a norm, `number` is the inverse of the row's root mean square.
template <int OPERATOR, bool WIDE>
DEVICE float apply(float a, float b, float number) {
  switch (OPERATOR) {
    case NUMBER: return number;
    case NEGATIVE: return -a;
    case SQUARE: return a * a;
    case SIGMOID: return 1.0f / (1.0f + expf(-a));
    case TANH: return tanhf(a);
    case NORM: return a * number;
    case WEIGHTED_NORM: return rounded<WIDE>(a * number) * b;
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    // Unlike fmaxf and fminf, these keep a NaN, as MLX does.
    case MAXIMUM: return a != a || a > b ? a : b;
    case MINIMUM: return a != a || a < b ? a : b;
    default: return a;
  }
}

template <int INDEX, int OPERATOR, bool WIDE, int FIRST, int SECOND, unsigned BITS>
DEVICE void step(float (&values)[READS + STEPS][EACH]) {
  if constexpr (INDEX < STEPS) {
    float number = __uint_as_float(BITS);
    if constexpr (OPERATOR == NORM || OPERATOR == WEIGHTED_NORM) {
      float* const shares = reinterpret_cast<float*>(shared_memory()) + INDEX * WARPS;
      number = inverse_rms(values[FIRST], number, shares);
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const float exact = apply<OPERATOR, WIDE>(values[FIRST][i], values[SECOND][i], number);
      values[READS + INDEX][i] = rounded<WIDE>(exact);
    }
  }
}

#define FIRST_1(F) F(0)
#define FIRST_2(F) FIRST_1(F) F(1)
#define FIRST_3(F) FIRST_2(F) F(2)
#define FIRST_4(F) FIRST_3(F) F(3)
#define FIRST_5(F) FIRST_4(F) F(4)
#define FIRST_6(F) FIRST_5(F) F(5)
#define FIRST_7(F) FIRST_6(F) F(6)
#define FIRST_8(F) FIRST_7(F) F(7)
#define FIRST_OF(count) FIRST_##count
#define UP_TO(count) FIRST_OF(count)
#define EACH_READ(F) UP_TO(READS)(F)
#define EACH_STEP(F) FIRST_8(F) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)

#define ARRAY(i) const char* array##i,
// The byte at which an array starts in its buffer.
#define PLACE(i) , int at##i
#define READ(i)                                                                         \
  read<READ_WIDE_##i, READ_PER_ROW_##i, READ_LENGTH_##i, READ_START_##i, READ_STRIDE_##i>( \
      values[i], array##i + at##i);
#define STEP(i) \
  step<i, STEP_OPERATOR_##i, STEP_WIDE_##i, STEP_FIRST_##i, STEP_SECOND_##i, STEP_BITS_##i>(values);

KERNEL(THREADS) KERNEL_NAME(EACH_READ(ARRAY) char* out EACH_READ(PLACE)) {
  float values[READS + STEPS][EACH];
  // Every array is asked for at once, so that the block waits for memory only once.
  EACH_READ(READ)
  EACH_STEP(STEP)
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (column_of(i) >= COLUMNS) continue;
    const Offset at = Offset(blockIdx.x) * COLUMNS + column_of(i);
    const float result = values[READS + STEPS - 1][i];
    if constexpr (WIDE_RESULT) {
      reinterpret_cast<float*>(out)[at] = result;
    } else {
      reinterpret_cast<Element*>(out)[at] = to_element(result);
    }
  }
}
