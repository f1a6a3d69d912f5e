// Picks one token's TOP_K of EXPERTS gates, as a stable sort would, and scores them. Each expert has
// a thread, which counts the gates that sort before its own, and that needs no exchange.
#pragma once
#include "elements.cuh"

#if CORRECTED
using Score = float;
#define CORRECTION_INPUT , const float* correction
#else
using Score = Element;
#define CORRECTION_INPUT
constexpr const float* correction = nullptr;
#endif

#if EXPERT_SCALES
#define SCALES_INPUT , const Element* expert_scales
#else
#define SCALES_INPUT
constexpr const Element* expert_scales = nullptr;
#endif

struct Choosing {
  float values[EXPERTS], chosen[TOP_K];
  unsigned keys[EXPERTS], group_keys[GROUPS];
};

// A number that sorts as MLX sorts values: both zeros alike, and NaN last.
DEVICE unsigned sort_key(float value) {
  constexpr unsigned SIGN = 1u << 31;
  if (value != value) return 0xffffffffu;
  const unsigned bits = __float_as_uint(value);
  return bits & SIGN ? SIGN - (bits - SIGN) : SIGN + bits;
}

template <int COUNT>
DEVICE int sorted_place(const unsigned (&keys)[COUNT], int own) {
  const unsigned key = keys[own];
  int place = 0;
#pragma unroll 32
  for (int other = 0; other < COUNT; ++other)
    place += keys[other] < key || (keys[other] == key && other < own);
  return place;
}

DEVICE float rounded(float value) {
  if constexpr (FLOAT32) return value;
  const unsigned bits = round_to_halves(value, value);
  return element_at(&bits, 0);
}

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}

// Each warp works the sum out for itself. The result is rounded as stock's is, which makes ties.
DEVICE float softmax(const float (&logits)[EXPERTS], float own) {
  float largest = logits[0], total = 0.0f;
  for (int i = threadIdx.x % 32; i < EXPERTS; i += 32) largest = fmaxf(largest, logits[i]);
#pragma unroll
  for (int mask = 16; mask; mask /= 2) largest = fmaxf(largest, from_lane_xor(largest, mask));
  for (int i = threadIdx.x % 32; i < EXPERTS; i += 32) total += expf(logits[i] - largest);
  return rounded(expf(own - largest) / warp_sum(total));
}

// MLX's form of it, so that large logits round to one where stock's do.
DEVICE float sigmoid(float logit) {
  const float lesser = 1.0f / (1.0f + expf(fabsf(logit)));
  return logit < 0.0f ? lesser : 1.0f - lesser;
}

DEVICE float sum_of_largest_two(const float* values) {
  const bool swapped = sort_key(values[1]) > sort_key(values[0]);
  float first = values[swapped], second = values[!swapped];
  for (int i = 2; i < EXPERTS / GROUPS; ++i) {
    const float next = values[i];
    if (sort_key(next) > sort_key(second)) second = sort_key(next) > sort_key(first) ? first : next;
    if (sort_key(next) > sort_key(first)) first = next;
  }
  return first + second;
}

// The whole block calls this, once `shared.values` holds the logits and a barrier has passed.
// The scores are the piece that follows the indices.
DEVICE void choose(Choosing& shared, const float* correction, const Element* expert_scales,
                   unsigned* indices) {
  const bool active = threadIdx.x < EXPERTS;
  const int own = active ? threadIdx.x : 0;
  const float scale = EXPERT_SCALES ? read_element(expert_scales + own) : 1.0f;
  float gate = active ? shared.values[own] : 0.0f;
  if (SOFTMAX_GATES && threadIdx.x / 32 < cdiv(EXPERTS, 32)) gate = softmax(shared.values, gate);
  if constexpr (CORRECTED) gate = sigmoid(gate);
  float ranked = CORRECTED ? gate + correction[own] : gate;
  if constexpr (DROPPED > 0) {
    constexpr int SIZE = EXPERTS / GROUPS;
    if (active) shared.values[own] = ranked;
    __syncthreads();
    if (threadIdx.x < GROUPS)
      shared.group_keys[own] = sort_key(sum_of_largest_two(shared.values + own * SIZE));
    __syncthreads();
    if (sorted_place(shared.group_keys, own / SIZE) < DROPPED) ranked = 0.0f;
  }
  if (active) shared.keys[own] = sort_key(LARGEST_FIRST ? -ranked : ranked);
  __syncthreads();
  const int place =
      active ? sorted_place(shared.keys, own) - (LARGEST_FIRST ? 0 : EXPERTS - TOP_K) : -1;
  const bool picked = place >= 0 && place < TOP_K;
  if (picked) shared.chosen[place] = gate;
  __syncthreads();
  if (!picked) return;
  const float largest = shared.chosen[LARGEST_FIRST ? 0 : TOP_K - 1];
  const auto weight = [&](float value) { return SOFTMAX ? expf(value - largest) : value; };
  float total = 0.0f;
  for (int i = 0; i < TOP_K; ++i) total += weight(shared.chosen[i]);
  if constexpr (DIVIDED) gate = weight(gate) / (total + __uint_as_float(GUARD_BITS));
  gate *= __uint_as_float(FACTOR_BITS) * scale;
  const Offset at = Offset(blockIdx.x) * TOP_K + place;
  Score* const scores = next_piece<Score>(indices, Offset(gridDim.x) * TOP_K);
  indices[at] = own;
  if constexpr (CORRECTED) {
    scores[at] = gate;
  } else {
    scores[at] = to_element(gate);
  }
}
