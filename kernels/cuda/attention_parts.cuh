// A part is one query row's softmax over some of the keys. Parts are joined in a fixed order.
#pragma once
#include "attention_hardware.cuh"
#include "elements.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000u)
// Scores are kept multiplied by this, since the hardware raises 2, not e.
constexpr float LOG2_E = 1.44269504f;

// A stored part is its sums, then its top and its total, and is padded to 16 bytes.
constexpr int PART_SUMS = 16 * cdiv(VALUE_SIZE, 16), PART_FLOATS = PART_SUMS + 4;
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
    if (quad == 0) *reinterpret_cast<float4*>(row + PART_SUMS) = {top, total, 0.0f, 0.0f};
  }
};

// Joins every STEP-th of the `count` parts that lie in a row in global memory, from `first` on.
template <int STEP>
DEVICE Part join_stored(const float* parts, int quad, int first, int count) {
  // Eight reads are in flight at once, since each waits on L2.
  constexpr int BATCH = 8;
  Part joined = Part::empty();
  for (; first < count; first += BATCH * STEP) {
    Part batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float* part = parts + min(first + i * STEP, count - 1) * PART_FLOATS;
      const float4 weights = read_coherent(part + PART_SUMS);
      const float top = first + i * STEP < count ? weights.x : MINUS_INFINITY;
      batch[i] = {top, weights.y, read_coherent(part + 4 * quad)};
    }
    joined.absorb(batch);
  }
  return joined;
}

// The output, stored as (batch, rows, heads, columns), which is how a model goes on to read it.
struct Output {
  Element* first;
  const Element* sinks;
  int heads, rows;

  // `query` counts through (batch, heads, rows). A row that saw no key becomes zeros.
  DEVICE void store(Part part, int query, int quad) const {
    const int row = query % rows, head = query / rows % heads, batch = query / rows / heads;
    if (sinks) part.absorb<1>({Part{read_element(sinks + head) * LOG2_E, 1.0f, {}}});
    const float factor = part.total == 0.0f ? 0.0f : __fdividef(1.0f, part.total);
    Element* to = first + ((Offset(batch) * rows + row) * heads + head) * VALUE_SIZE;
    reinterpret_cast<uint2*>(to)[quad] = {
        round_to_halves(part.sums.x * factor, part.sums.y * factor),
        round_to_halves(part.sums.z * factor, part.sums.w * factor)};
  }
};
