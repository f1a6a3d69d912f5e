// Norms and rotates the heads of queries and keys, and puts heads before tokens. A warp takes one
// head of one token, and each lane a pair of its elements at a time.
#include "rope_norms.cuh"

// `offset_step` is 1 where each sequence has an offset of its own, and otherwise 0.
KERNEL(32 * WARPS)
KERNEL_NAME(const Element* queries, const Element* keys, const int* offsets, const float* freqs,
            NORM_INPUTS Element* rotated_queries, Element* rotated_keys, int tokens, int length,
            int offset_step) {
  const int lane = threadIdx.x % 32, index = blockIdx.x * WARPS + threadIdx.x / 32;
  const int token = index / (HEADS + KV_HEADS), slot = index % (HEADS + KV_HEADS);
  if (token >= tokens) return;
  const bool key = slot >= HEADS;
  const int heads = key ? KV_HEADS : HEADS, head = key ? slot - HEADS : slot;
  const int sequence = token / length, step = token % length;
  const Element* x = (key ? keys : queries) + (Offset(token) * heads + head) * HEAD_SIZE;
  Element* out = (key ? rotated_keys : rotated_queries) +
                 ((Offset(sequence) * heads + head) * length + step) * HEAD_SIZE;

  float inverse = 0.0f;
  if constexpr (WITH_NORM) {
    float squares = 0.0f;
    for (int i = lane; i < HEAD_SIZE; i += 32) squares += read_element(x + i) * read_element(x + i);
#pragma unroll
    for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
    inverse = 1.0f / sqrtf(squares / HEAD_SIZE + __uint_as_float(NORM_EPSILON_BITS));
  }
  const auto value = [&](int i) {
    if constexpr (!WITH_NORM) return read_element(x + i);
    return read_element(x + i) * inverse * PLUS_OFFSET(read_element((key ? key_norm : query_norm) + i));
  };

  const float position = float(offsets[sequence * offset_step] + step);
  for (int pair = lane; pair < DIMS / 2; pair += 32) {
    const int first = TRADITIONAL ? 2 * pair : pair, second = first + (TRADITIONAL ? 1 : DIMS / 2);
    const float a = value(first), b = value(second);
    float sine, cosine;
    sincosf(position / freqs[pair], &sine, &cosine);
    out[first] = to_element(a * cosine - b * sine);
    out[second] = to_element(a * sine + b * cosine);
  }
  for (int i = DIMS + lane; i < HEAD_SIZE; i += 32) out[i] = to_element(value(i));
}
