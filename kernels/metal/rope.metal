// Norms and rotates the heads of queries and keys, and puts heads before tokens. A simdgroup takes
// one head of one token.
#include "rotation.h"

namespace autotune {

struct Side {
  const device T* x;
  const device T* norm;
  device T* out;
};

struct OutputHead {
  device T* first;
};

METAL_FUNC void put(OutputHead head, int item, T value) {
  head.first[item] = value;
}

// `offset_step` is 1 where each sequence has an offset of its own, and otherwise 0.
METAL_FUNC void rotate(Side queries, Side keys, const device int* offsets, const device float* freqs,
                       int tokens, int length, int offset_step, int index, int lane) {
  const int token = index / (HEADS + KV_HEADS), slot = index % (HEADS + KV_HEADS);
  if (token >= tokens) {
    return;
  }
  const bool key = slot >= HEADS;
  const Side side = key ? keys : queries;
  const int heads = key ? KV_HEADS : HEADS, head = key ? slot - HEADS : slot;
  const int sequence = token / length, step = token % length;
  const Line<T> x = {side.x + (long(token) * heads + head) * HEAD_SIZE, 1};
  const OutputHead out = {side.out + ((long(sequence) * heads + head) * length + step) * HEAD_SIZE};
  const Line<T> norm = {side.norm, 1};
  const Line<float> divisors = {freqs, 1};
  rotate_head(out, x, norm, divisors, offsets[sequence * offset_step] + step, lane);
}

} // namespace autotune
