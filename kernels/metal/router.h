// Picks one token's TOP_K of EXPERTS gates, as a stable sort would, and scores them. For each gate
// a thread counts those that sort before it, which needs no exchange.
#pragma once
#include "common.h"

namespace autotune {

constant constexpr int GROUP_EXPERTS = EXPERTS / GROUPS;

// A number that sorts as MLX sorts values: both zeros alike, and NaN last.
METAL_FUNC uint sort_key(float value) {
  const uint size = as_type<uint>(value) & 0x7fffffffu;
  const bool negative = size != 0u && size != as_type<uint>(value);
  return size > 0x7f800000u ? 0xffffffffu : negative ? 0x7fffffffu - size : 0x80000000u + size;
}

METAL_FUNC int sorted_place(const threadgroup uint* keys, int count, int own) {
  const uint key = keys[own];
  int place = 0;
  for (int other = 0; other < count; other++) {
    place += int(keys[other] < key || (keys[other] == key && other < own));
  }
  return place;
}

// MLX's form of it, so that large logits round to one where stock's do.
METAL_FUNC float sigmoid(float logit) {
  const float lesser = 1.0f / (1.0f + metal::precise::exp(metal::abs(logit)));
  return logit < 0.0f ? lesser : 1.0f - lesser;
}

// Turns the logits into gates. A softmax is rounded as stock's is, which makes ties.
METAL_FUNC void make_gates(threadgroup float* gates, int worker) {
  float largest = 0.0f;
  float total = 0.0f;
  if (SOFTMAX_GATES) {
    // Each simdgroup works these out for itself.
    largest = gates[0];
    for (int i = worker % 32; i < EXPERTS; i += 32) {
      largest = metal::max(largest, gates[i]);
    }
    largest = simd_max(largest);
    for (int i = worker % 32; i < EXPERTS; i += 32) {
      total += metal::precise::exp(gates[i] - largest);
    }
    total = simd_sum(total);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  for (int own = worker; own < EXPERTS; own += THREADS) {
    if (SOFTMAX_GATES) {
      gates[own] = float(static_cast<T>(metal::precise::exp(gates[own] - largest) / total));
    } else if (CORRECTED) {
      gates[own] = sigmoid(gates[own]);
    }
  }
}

METAL_FUNC float corrected(
    const threadgroup float* gates, const device float* correction, int expert) {
  return CORRECTED ? gates[expert] + correction[expert] : gates[expert];
}

// Each group's key, from the sum of its two largest.
METAL_FUNC void rank_groups(
    const threadgroup float* gates,
    const device float* correction,
    threadgroup uint* group_keys,
    int worker) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int group = worker; group < GROUPS; group += THREADS) {
    float first = corrected(gates, correction, group * GROUP_EXPERTS);
    float second = first;
    for (int i = 1; i < GROUP_EXPERTS; i++) {
      const float next = corrected(gates, correction, group * GROUP_EXPERTS + i);
      if (sort_key(next) > sort_key(first)) {
        second = first;
        first = next;
      } else if (i == 1 || sort_key(next) > sort_key(second)) {
        second = next;
      }
    }
    group_keys[group] = sort_key(first + second);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

METAL_FUNC float weight_of(float gate, float largest) {
  return SOFTMAX ? metal::precise::exp(gate - largest) : gate;
}

// Every thread calls this, once it has written its share of the logits into `gates`. That has room
// for EXPERTS + TOP_K, and `keys` for EXPERTS + GROUPS.
METAL_FUNC void choose(
    threadgroup float* gates,
    threadgroup uint* keys,
    const device float* correction,
    device uint* indices,
    device Score* scores,
    int worker) {
  threadgroup float* chosen = gates + EXPERTS;
  threadgroup uint* group_keys = keys + EXPERTS;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  make_gates(gates, worker);
  if (DROPPED > 0) {
    rank_groups(gates, correction, group_keys, worker);
  }
  for (int own = worker; own < EXPERTS; own += THREADS) {
    const bool out = DROPPED > 0 && sorted_place(group_keys, GROUPS, own / GROUP_EXPERTS) < DROPPED;
    const float ranked = out ? 0.0f : corrected(gates, correction, own);
    keys[own] = sort_key(LARGEST_FIRST ? -ranked : ranked);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int own = worker; own < EXPERTS; own += THREADS) {
    const int place = sorted_place(keys, EXPERTS, own) - (LARGEST_FIRST ? 0 : EXPERTS - TOP_K);
    if (place >= 0 && place < TOP_K) {
      chosen[place] = gates[own];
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
    const float share = DIVIDED ? weight_of(gate, largest) / (total + GUARD) : gate;
    scores[place] = static_cast<Score>(share * FACTOR);
  }
}

} // namespace autotune
