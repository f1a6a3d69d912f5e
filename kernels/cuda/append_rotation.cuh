// Norms and rotates rows of queries and keys where they lie in shared memory. A warp takes one row
// at a time, and each lane some pairs of its elements.
#pragma once
#include "attention.cuh"

constexpr int LANE_PAIRS = cdiv(HEAD_SIZE / 2, 32);

// Where one side of a pair lies. Beyond DIMS, pairs are neighbours that do not turn.
DEVICE int place_of(int pair, int side) {
  return TRADITIONAL || pair >= DIMS / 2 ? 2 * pair + side : pair + side * (DIMS / 2);
}

DEVICE int lane_pair(int i) {
  return threadIdx.x % 32 + 32 * i;
}

// Takes whole turns off an angle. Two floats hold 2 pi to 48 bits, and neither product is rounded.
DEVICE float within_a_turn(float angle) {
  const float turns = rintf(angle * 0.159154943f);
  return __fmaf_rn(turns, 1.74845553e-7f, __fmaf_rn(turns, -6.28318548f, angle));
}

// A lane's share of a norm's weight.
struct HeadNorm {
  float weights[LANE_PAIRS][2];

  DEVICE explicit HeadNorm(const Element* from) {
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS * WITH_NORM; ++i) {
      const int pair = min(lane_pair(i / 2), HEAD_SIZE / 2 - 1);
      weights[i / 2][i % 2] = PLUS_OFFSET(read_element(from + place_of(pair, i % 2)));
    }
  }
};

// A warp divides one row of values by its root mean square.
DEVICE void normalize_value(char* shared_row) {
  unsigned* const pairs = reinterpret_cast<unsigned*>(shared_row);
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < cdiv(VALUE_SIZE / 2, 32); ++i) {
    const unsigned bits = lane_pair(i) < VALUE_SIZE / 2 ? pairs[lane_pair(i)] : 0;
    const float first = element_at(&bits, 0), second = element_at(&bits, 1);
    squares += first * first + second * second;
  }
#pragma unroll
  for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
  const float inverse =
      inverse_root(squares * (1.0f / VALUE_SIZE) + __uint_as_float(VALUE_EPSILON_BITS));
#pragma unroll
  for (int i = 0; i < cdiv(VALUE_SIZE / 2, 32); ++i) {
    if (lane_pair(i) >= VALUE_SIZE / 2) continue;
    const unsigned bits = pairs[lane_pair(i)];
    pairs[lane_pair(i)] =
        round_to_halves(element_at(&bits, 0) * inverse, element_at(&bits, 1) * inverse);
  }
}

// It is made first, so that its reads are in flight while the rows are on their way.
struct Rotation {
  int offset;
  float freqs[LANE_PAIRS];

  DEVICE Rotation(const int* offsets, const float* all_freqs)
      : offset(DIMS ? read_int(offsets) : 0) {
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      const int* bits = reinterpret_cast<const int*>(all_freqs) + lane_pair(i);
      freqs[i] = lane_pair(i) < DIMS / 2 ? __uint_as_float(read_int(bits)) : 1.0f;
    }
  }

  // `step` counts the row's token from the first of this call.
  DEVICE void apply(char* shared_row, int step, const HeadNorm& norm) const {
    Element* row = reinterpret_cast<Element*>(shared_row);
    float x[LANE_PAIRS][2], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
      const int pair = lane_pair(i / 2);
      const unsigned bits = pair < HEAD_SIZE / 2 ? row[place_of(pair, i % 2)] : 0;
      const float value = x[i / 2][i % 2] = element_at(&bits, 0);
      squares += value * value;
    }
    if constexpr (WITH_NORM) {
#pragma unroll
      for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
      const float inverse =
          inverse_root(squares * (1.0f / HEAD_SIZE) + __uint_as_float(NORM_EPSILON_BITS));
#pragma unroll
      for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
        x[i / 2][i % 2] *= inverse * norm.weights[i / 2][i % 2];
      }
    }
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      const int pair = lane_pair(i);
      if (pair >= HEAD_SIZE / 2) continue;
      float a = x[i][0], b = x[i][1];
      if (pair < DIMS / 2) {
        const float angle = within_a_turn(float(offset + step) / freqs[i]);
        const float sine = near_sine(angle), cosine = near_cosine(angle);
        const float gain = __uint_as_float(GAIN_BITS), turned = a * sine + b * cosine;
        a = gain * (a * cosine - b * sine), b = gain * turned;
      }
      row[place_of(pair, 0)] = to_element(a), row[place_of(pair, 1)] = to_element(b);
    }
  }
};
