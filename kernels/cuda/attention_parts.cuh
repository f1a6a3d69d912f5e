// A part is one query row's softmax over some of the keys. Parts are joined in a fixed order.
#pragma once
#include "attention_hardware.cuh"
#include "elements.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000u)
// Scores are kept multiplied by this, since the hardware raises 2, not e.
constexpr float LOG2_E = 1.44269504f;

// A stored part is its sums, then its top and its total, and is padded to whole sectors of 32
// bytes: L2 must fetch the rest of one that was only partly written.
constexpr int PART_SUMS = 16 * cdiv(VALUE_SIZE, 16), PART_FLOATS = PART_SUMS + 8;
// Each thread takes four neighbouring columns.
constexpr int QUADS = VALUE_SIZE / 4;

// What to subtract from scores so that none overflows. With no key yet, infinities would give NaN.
DEVICE float shift_for(float top) {
  return top == MINUS_INFINITY ? 0.0f : top;
}

// The top score, the total of 2^(score - top), and four columns of the values so weighted.
struct Part {
  float top, total;
  float4 sums;

  static DEVICE Part empty() { return {MINUS_INFINITY, 0.0f, {}}; }

  template <int COUNT>
  DEVICE void absorb(const Part (&others)[COUNT]) {
    float higher = top;
#pragma unroll
    for (const Part& other : others) higher = fmaxf(higher, other.top);
    const float shift = shift_for(higher), own = two_to_the(top - shift);
    *this = {higher, total * own, {sums.x * own, sums.y * own, sums.z * own, sums.w * own}};
#pragma unroll
    for (const Part& other : others) {
      const float theirs = two_to_the(other.top - shift);
      total += other.total * theirs;
      sums = {sums.x + other.sums.x * theirs, sums.y + other.sums.y * theirs,
              sums.z + other.sums.z * theirs, sums.w + other.sums.w * theirs};
    }
  }

  DEVICE void store(float* row, int quad) const {
    reinterpret_cast<float4*>(row)[quad] = sums;
    if (quad < 2) reinterpret_cast<float4*>(row + PART_SUMS)[quad] = {top, total, 0.0f, 0.0f};
  }

  // A row that saw no key becomes zeros.
  DEVICE void finish(Element* row, int quad) const {
    const float factor = total == 0.0f ? 0.0f : __fdividef(1.0f, total);
    reinterpret_cast<uint2*>(row)[quad] = {round_to_halves(sums.x * factor, sums.y * factor),
                                           round_to_halves(sums.z * factor, sums.w * factor)};
  }
};

// So many parts are read at once, since each read waits on L2.
constexpr int BATCH = 8;

// Joins every STEP-th of the `count` parts that lie in a row in global memory, from `first` on.
template <int STEP>
DEVICE Part join_stored(const float* parts, int quad, int first, int count) {
  Part joined = Part::empty();
  parts += first * PART_FLOATS;
#pragma unroll 1
  for (; first < count; first += BATCH * STEP, parts += BATCH * STEP * PART_FLOATS) {
    Part batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float* part = parts + i * STEP * PART_FLOATS;
      batch[i] = Part::empty();
      if (first + i * STEP >= count) continue;
      const float4 weights = read_coherent(part + PART_SUMS);
      batch[i] = {weights.x, weights.y, read_coherent(part + 4 * quad)};
    }
    joined.absorb(batch);
  }
  return joined;
}
