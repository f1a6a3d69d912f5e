// A part is one query row's softmax over some of the keys. Parts are joined in a fixed order.
#pragma once
#include "attention_hardware.cuh"
#include "elements.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000u)

// A stored part is its sums, then its top and its total, and is padded to 16 bytes.
constexpr int PART_SUMS = 16 * cdiv(VALUE_SIZE, 16), PART_FLOATS = PART_SUMS + 4;
// Each thread takes four neighbouring columns.
constexpr int QUADS = VALUE_SIZE / 4;

// What to subtract from scores so that none overflows. With no key yet, infinities would give NaN.
DEVICE float shift_for(float top) {
  return top == MINUS_INFINITY ? 0.0f : top;
}

// The top score, the total of exp(score - top), and four columns of the values so weighted.
struct Part {
  float top, total;
  float4 sums;

  static DEVICE Part empty() { return {MINUS_INFINITY, 0.0f, {}}; }

  DEVICE void absorb(const Part& other) {
    const float higher = fmaxf(top, other.top), shift = shift_for(higher);
    const float own = exponential(top - shift), theirs = exponential(other.top - shift);
    top = higher, total = total * own + other.total * theirs;
    sums = {sums.x * own + other.sums.x * theirs, sums.y * own + other.sums.y * theirs,
            sums.z * own + other.sums.z * theirs, sums.w * own + other.sums.w * theirs};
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
    float4 sums[BATCH], weights[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float* part = parts + min(first + i * STEP, count - 1) * PART_FLOATS;
      sums[i] = read_coherent(part + 4 * quad), weights[i] = read_coherent(part + PART_SUMS);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * STEP < count) joined.absorb({weights[i].x, weights[i].y, sums[i]});
    }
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
    if (sinks) part.absorb({read_element(sinks + head), 1.0f, {}});
    const float factor = part.total == 0.0f ? 0.0f : 1.0f / part.total;
    Element* to = first + ((Offset(batch) * rows + row) * heads + head) * VALUE_SIZE;
    reinterpret_cast<uint2*>(to)[quad] = {
        round_to_halves(part.sums.x * factor, part.sums.y * factor),
        round_to_halves(part.sums.z * factor, part.sums.w * factor)};
  }
};
