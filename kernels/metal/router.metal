// Picks each token's TOP_K of EXPERTS gates, as a stable sort would, and scores them. A threadgroup
// takes one token. Each thread counts the gates that sort before its own, which needs no exchange.
#include "common.h"

namespace autotune {

// A number that sorts as MLX sorts values: both zeros alike, and NaN last.
METAL_FUNC uint sort_key(float value) {
  const uint size = as_type<uint>(value) & 0x7fffffffu;
  const bool negative = size != 0u && size != as_type<uint>(value);
  return size > 0x7f800000u ? 0xffffffffu : negative ? 0x7fffffffu - size : 0x80000000u + size;
}

METAL_FUNC float weight_of(float gate, float largest) {
  return SOFTMAX ? metal::precise::exp(gate - largest) : gate;
}

METAL_FUNC void pick_experts(
    const device T* gates,
    device uint* indices,
    device T* scores,
    threadgroup uint* keys,
    threadgroup float* chosen,
    int worker) {
  for (int own = worker; own < EXPERTS; own += THREADS) {
    const float gate = static_cast<float>(gates[own]);
    keys[own] = sort_key(LARGEST_FIRST ? -gate : gate);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int own = worker; own < EXPERTS; own += THREADS) {
    const uint key = keys[own];
    int place = LARGEST_FIRST ? 0 : TOP_K - EXPERTS;
    for (int other = 0; other < EXPERTS; other++) {
      place += int(keys[other] < key || (keys[other] == key && other < own));
    }
    if (place >= 0 && place < TOP_K) {
      chosen[place] = static_cast<float>(gates[own]);
      indices[place] = uint(own);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const float largest = chosen[LARGEST_FIRST ? 0 : TOP_K - 1];
  for (int place = worker; place < TOP_K; place += THREADS) {
    float total = 0.0f;
    for (int i = 0; i < TOP_K; i++) {
      total += weight_of(chosen[i], largest);
    }
    const float gate = chosen[place];
    scores[place] = static_cast<T>(DIVIDED ? weight_of(gate, largest) / total : gate);
  }
}

} // namespace autotune
