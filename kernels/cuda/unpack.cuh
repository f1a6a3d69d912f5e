// Every weight format, dense included, as runs: the stretch of a row that one lane reads at once.
// A run is whole words and lies in one quantization group. Each row is one little-endian bit
// stream. BITS is 0 for dense weights; otherwise one of AFFINE, MX and NV is 1.
#pragma once
#include "elements.cuh"

constexpr bool QUANTIZED = BITS != 0;
constexpr int WEIGHT_BITS = QUANTIZED ? BITS : 8 * ELEMENT_BYTES;
constexpr int RUN = !QUANTIZED ? 16 / ELEMENT_BYTES : BITS == 8 || NV ? 16 : 32;
constexpr int RUN_BYTES = RUN * WEIGHT_BITS / 8;
constexpr int X_RUN_BYTES = RUN * ELEMENT_BYTES;
constexpr int SCALE_BYTES = AFFINE ? ELEMENT_BYTES : 1;
// The least that a pointer to the weights is aligned to.
constexpr int WORD_BYTES = QUANTIZED ? 4 : ELEMENT_BYTES;

constexpr Offset X_ROW_BYTES = Offset(K) * ELEMENT_BYTES;
constexpr Offset ROW_BYTES = Offset(K) * WEIGHT_BITS / 8;
constexpr Offset SCALE_ROW_BYTES = Offset(K) / GROUP_SIZE * SCALE_BYTES;

using Run = Words<RUN_BYTES>;

DEVICE unsigned code_at(const Run& run, int index) {
  const int word = index * BITS / 32, shift = index * BITS % 32;
  unsigned bits = run.at[word] >> shift;
  if (shift + BITS > 32) bits |= run.at[word + 1] << (32 - shift);
  return bits & ((1u << BITS) - 1);
}

// A sign and WIDTH - 1 other bits, moved to the top of a float's fields, keep their meaning up to
// a power of two, subnormals included. E2M1 has 1 mantissa bit and bias 1; E4M3 has 3 and 7.
template <int WIDTH>
struct Minifloat {
  static constexpr int MANTISSA = WIDTH == 4 ? 1 : 3;
  static constexpr int BIAS = WIDTH == 4 ? 1 : 7;
  static constexpr unsigned SIGN = 1u << WIDTH >> 1;

  static DEVICE float to_float(unsigned code) {
    const unsigned bits = (code & SIGN) << (32 - WIDTH) | (code & (SIGN - 1)) << (23 - MANTISSA);
    return __uint_as_float(bits) * __uint_as_float((254u - BIAS) << 23);
  }
};

// A run's scale and bias, for the kernels that multiply in float32.
struct FloatScaling {
  float scale, bias;
};

DEVICE FloatScaling float_scaling(unsigned scale, unsigned bias) {
  if constexpr (AFFINE) {
    return {element_at(&scale, 0), element_at(&bias, 0)};
  } else if constexpr (NV) {
    return {Minifloat<8>::to_float(scale), 0.0f};
  } else {
    // 2^(scale - 127), which for 0 is subnormal.
    return {__uint_as_float(scale ? scale << 23 : 1u << 22), 0.0f};
  }
}

DEVICE float weight_at(const Run& run, int index, FloatScaling scaling) {
  if constexpr (!QUANTIZED) {
    return element_at(run.at, index);
  } else if constexpr (AFFINE) {
    // Integer-to-float conversion runs at an eighth of the rate of this OR and subtraction.
    const float code = __uint_as_float(0x4b000000u | code_at(run, index)) - 8388608.0f;
    return __fmaf_rn(code, scaling.scale, scaling.bias);
  } else {
    return Minifloat < BITS == 4 ? 4 : 8 > ::to_float(code_at(run, index)) * scaling.scale;
  }
}

#if !FLOAT32
constexpr int HALF_MANTISSA = BFLOAT16 ? 7 : 10;
constexpr int HALF_BIAS = BFLOAT16 ? 127 : 15;
constexpr unsigned BOTH = 0x00010001u;
constexpr unsigned MINUS_ZERO = 0x8000u * BOTH;

DEVICE constexpr unsigned power_of_two(int exponent) {
  return (unsigned(exponent + HALF_BIAS) << HALF_MANTISSA) * BOTH;
}

// The same for the tensor cores, each in both halves of a word. A weight is
// code * widen * scale + bias, rounded once to the activations' type.
struct HalfScaling {
  unsigned widen, scale, bias;
};

// `scale` and `bias` hold the stored value in each half.
DEVICE HalfScaling half_scaling(unsigned scale, unsigned bias) {
  constexpr int SHORTFALL = HALF_BIAS - Minifloat < BITS == 4 ? 4 : 8 > ::BIAS;
  if constexpr (AFFINE && BFLOAT16) {
    // A byte read as bfloat16 is itself times 2^-133, and the largest factor is 2^127.
    return {power_of_two(127), fma_halves(scale, power_of_two(6), MINUS_ZERO), bias};
  } else if constexpr (AFFINE) {
    return {power_of_two(0), scale, bias};
  } else if constexpr (NV) {
    const float value = Minifloat<8>::to_float(scale & 255);
    return {power_of_two(SHORTFALL), round_to_halves(value, value), MINUS_ZERO};
  } else {
    // The scale alone may lie outside the type's range, so two normal factors share it.
    const int exponent = int(scale & 255) - 127 + SHORTFALL;
    const int last = max(1 - HALF_BIAS, min(exponent, HALF_BIAS));
    const int first = max(1 - HALF_BIAS, min(exponent - last, HALF_BIAS));
    return {power_of_two(first), power_of_two(last), MINUS_ZERO};
  }
}

// Codes 2 * pair and the next, one at the bottom of each half of a word.
DEVICE unsigned code_pair(const Run& run, int pair) {
  if constexpr (BITS == 4) {
    // The two masks serve four pairs, and a nibble's byte has a clear sign bit to copy as zeros.
    const unsigned word = run.at[pair / 4];
    return permute(word & 0x0f0f0f0fu, word >> 4 & 0x0f0f0f0fu, 0x8480u + pair % 4 * 0x0101u);
  } else if constexpr (BITS == 8) {
    return permute(run.at[pair / 2], 0, pair % 2 ? 0x4342u : 0x4140u);
  } else {
    return code_at(run, 2 * pair) | code_at(run, 2 * pair + 1) << 16;
  }
}

// The same for codes 2t and 2t + 1 of one eight of the run, in lane 4g + t.
DEVICE unsigned lane_code_pair(const Run& run, int eight) {
  constexpr int LAST = RUN_BYTES / 4 - 1;
  const unsigned t = threadIdx.x % 4;
  if constexpr (BITS == 4) {
    // Byte t of each word, gathered once for all four eights.
    const unsigned pick = 0x40u + t * 0x11u, low = permute(run.at[0], run.at[1], pick);
    const unsigned high = permute(run.at[LAST - 1], run.at[LAST], pick);
    return code_pair({LAST == 1 ? low : permute(low, high, 0x5410u)}, eight);
  } else {
    const int word = eight * BITS / 4;
    const auto both = static_cast<unsigned long long>(run.at[least(word + 1, LAST)]) << 32;
    const unsigned bits = (both | run.at[word]) >> (eight * BITS % 4 * 8 + 2 * BITS * t);
    constexpr unsigned MASK = (1u << BITS) - 1;
    return (bits & MASK) | (bits << (16 - BITS) & MASK << 16);
  }
}

// Two codes as weights, in an operand register of the tensor cores.
DEVICE unsigned scaled_pair(unsigned codes, const HalfScaling& scaling) {
  unsigned offset = MINUS_ZERO;
  if constexpr (BITS == 4 && !AFFINE && BFLOAT16) {
    // One product makes both shifts, which do not overlap, and spares the narrower integer unit.
    codes = codes * (1u << 12 | 1u << 6) & 0x81c0u * BOTH;
  } else if constexpr (QUANTIZED && !AFFINE) {
    using Format = Minifloat<BITS == 4 ? 4 : 8>;
    codes = (codes & Format::SIGN * BOTH) << (16 - BITS) |
            (codes & (Format::SIGN - 1) * BOTH) << (HALF_MANTISSA - Format::MANTISSA);
  } else if constexpr (!BFLOAT16) {
    // In the mantissa of 1024, a code counts in units of one.
    codes |= power_of_two(10);
    offset |= power_of_two(10);
  }
  return fma_halves(fma_halves(codes, scaling.widen, offset), scaling.scale, scaling.bias);
}

// Weights 2 * pair and the next.
DEVICE unsigned weight_pair(const Run& run, int pair, const HalfScaling& scaling) {
  if constexpr (QUANTIZED) return scaled_pair(code_pair(run, pair), scaling);
  return run.at[pair];
}

// mxfp4 in bfloat16 is bound by its unpacking, and has a quicker way for scales of up to 1.
constexpr bool HAS_QUICK_WAY = BITS == 4 && !AFFINE && !NV && BFLOAT16;

// Whether any scale that was ORed into the low byte is too large for it.
DEVICE bool needs_two_factors(unsigned scales) {
  return scales & 0x80;
}

// Weights i and i + 4 of a word's eight, for each i. Those codes lie one in each half already.
DEVICE void quick_pairs(unsigned (&pairs)[4], unsigned word, unsigned scale) {
  const unsigned factor = (scale & 255) * (BOTH << HALF_MANTISSA) + power_of_two(-1);
  // Each half gets two codes' magnitudes at bits 2 and 6, and their signs at bits 11 and 15.
  // The compiler would split a mask that it can see in two, which costs an instruction each time.
  const unsigned magnitudes = permute(0x01dcu, 0, 0x1010u);
  const unsigned low = (word << 2 & magnitudes) | (word << 8 & ~magnitudes);
  const unsigned high = (word >> 6 & magnitudes) | (word & ~magnitudes);
  const unsigned codes[4] = {low << 4, low, high << 4, high};
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = fma_halves(codes[i] & 0x81c0u * BOTH, factor, MINUS_ZERO);
}
#endif
