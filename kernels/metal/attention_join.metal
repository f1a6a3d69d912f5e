// The second launch of a split attention: joins each query row's parts in the order of their
// splits, one column a thread.
#include "attention_parts.h"

namespace autotune {

METAL_FUNC void join(
    const device float* parts, device T* out, float sink, int rows, int splits, int query,
    int column) {
  if (column >= VALUE_SIZE) {
    return;
  }
  parts += long(query) * splits * PART_FLOATS;
  float top = -INFINITY;
  for (int split = 0; split < splits; split++) {
    top = metal::max(top, parts[split * PART_FLOATS + VALUE_SIZE]);
  }
  float total = 0.0f;
  float sum = 0.0f;
  for (int split = 0; split < splits; split++) {
    const device float* part = parts + split * PART_FLOATS;
    const float weight = metal::exp(part[VALUE_SIZE] - shift_for(top));
    total += weight * part[VALUE_SIZE + 1];
    sum += weight * part[column];
  }
  out[output_start(query, rows) + column] = static_cast<T>(sum * normalizer(top, total, sink));
}

} // namespace autotune
