// Turns the codes of a quantized weight into numbers, in every format. A line is one little-endian
// stream of BITS-bit codes, with one scale (and, if AFFINE, one offset) for each GROUP of them.
#pragma once
#include "common.h"

namespace autotune {

// Adjacent codes of one line. Nothing is converted until it is used, since the first use of a
// loaded value stalls the thread until it arrives.
template <int LENGTH>
struct PackedRun {
  static_assert(LENGTH * BITS % 32 == 0, "a run is a whole number of words");
  static_assert(GROUP % LENGTH == 0, "a run has one scale");
  uint words[LENGTH * BITS / 32];
  Scale scale;
  T offset;
};

// Codes become numbers by being placed inside a float's bits, since Apple GPUs convert from
// integers, and shift, at a quarter of the rate at which they mask and add.

// The codes at bit `at` of each half of `word`, for BITS of 2, 4 or 8.
METAL_FUNC half2 integer_pair(uint word, int at) {
  const int shift = at % 8;
  const uint mask = (((1u << BITS) - 1u) << shift) * 0x10001u;
  // The half 2^(10 - shift), in whose mantissa bit `shift` is worth one.
  const uint base = (uint(25 - shift) << 10) * 0x10001u;
  return as_type<half2>(((word >> (at - shift)) & mask) | base) - as_type<half2>(base);
}

// The code at bit `shift` of `window`, for a shift under 16.
METAL_FUNC float integer_at(uint window, int shift) {
  const uint base = uint(150 - shift) << 23;
  return as_type<float>((window & (((1u << BITS) - 1u) << shift)) | base) - as_type<float>(base);
}

// The E2M1 codes at bit `at` of each half of `word`. A half's exponent bias is 14 more.
METAL_FUNC half2 e2m1_pair(uint word, int at) {
  const uint nibbles = at % 8 == 0 ? word << 4 : word;
  const uint bytes = (nibbles & 0x80808080u) | ((nibbles >> 3) & 0x0e0e0e0eu);
  return as_type<half2>((at < 8 ? bytes << 8 : bytes) & 0xff00ff00u) * half2(16384.0h);
}

// The E4M3 codes at bit `at` of each half of `word`. A half's exponent bias is 8 more.
METAL_FUNC half2 e4m3_pair(uint word, int at) {
  const uint bytes = at == 0 ? word << 8 : word;
  return as_type<half2>((bytes & 0x80008000u) | ((bytes >> 1) & 0x3f803f80u)) * half2(256.0h);
}

// Code `i` as a number, before its scale. The compiler shares a pair between its two codes.
template <int LENGTH>
METAL_FUNC float code(const thread PackedRun<LENGTH>& run, int i) {
  const int index = i * BITS / 32;
  const int at = i * BITS % 32;
  const uint word = run.words[index];
  if constexpr (32 % BITS == 0) {
    const half2 pair = AFFINE ? integer_pair(word, at % 16)
        : BITS == 4           ? e2m1_pair(word, at % 16)
                              : e4m3_pair(word, at % 16);
    return at < 16 ? float(pair.x) : float(pair.y);
  } else {
    if (at + BITS > 32) {
      return integer_at((word >> at) | (run.words[index + 1] << (32 - at)), 0);
    }
    return integer_at(at < 16 ? word : word >> 16, at % 16);
  }
}

METAL_FUNC float scale_value(T stored) {
  return static_cast<float>(stored);
}

// nvfp4, the one format with groups of 16, has E4M3 scales. The others are a bare exponent.
METAL_FUNC float scale_value(uint8_t stored) {
  const half2 pair = e4m3_pair(uint(stored), 0);
  return GROUP == 16 ? float(pair.x) : as_type<float>(uint(stored) << 23);
}

template <typename U, int LENGTH>
METAL_FUNC U element(const thread PackedRun<LENGTH>& run, int i) {
  const float number = code(run, i);
  const float scale = scale_value(run.scale);
  const float offset = static_cast<float>(run.offset);
  return static_cast<U>(AFFINE ? fma(number, scale, offset) : number * scale);
}

// Adds a run's product with some inputs to `sum`, given its codes' product and the inputs' total.
template <int LENGTH>
METAL_FUNC float add_scaled(
    float sum, const thread PackedRun<LENGTH>& run, float unscaled, float total) {
  sum = fma(unscaled, scale_value(run.scale), sum);
  return AFFINE ? fma(total, static_cast<float>(run.offset), sum) : sum;
}

} // namespace autotune
