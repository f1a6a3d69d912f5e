// A part is one query row's softmax over some of the keys: the values weighted by
// exp(score - top), then the top score, then the total of the weights.
#pragma once
#include "common.h"

namespace autotune {

constant constexpr int PART_FLOATS = VALUE_SIZE + 2;

// What to subtract from scores so that none overflows. With no key yet, infinities would give NaN.
METAL_FUNC float shift_for(float top) {
  return top == -INFINITY ? 0.0f : top;
}

// What turns the sums of a whole row into its output. A row that saw no key becomes zeros.
METAL_FUNC float normalizer(float top, float total, float sink) {
  const float shift = shift_for(metal::max(top, sink));
  const float own = metal::exp(top - shift);
  const float all = total * own + metal::exp(sink - shift);
  return all == 0.0f ? 0.0f : own / all;
}

// `query` counts through (batch, heads, rows). The output is stored as (batch, rows, heads,
// columns), which is how a model goes on to read it.
METAL_FUNC long output_start(int query, int rows) {
  const int batch = query / rows / HEADS;
  return ((long(batch) * rows + query % rows) * HEADS + query / rows % HEADS) * VALUE_SIZE;
}

} // namespace autotune
