// Picks each token's TOP_K of EXPERTS gates, as a stable sort would, and scores them. A block takes
// one token. Each thread counts the gates that sort before its own, which needs no exchange.
#include "elements.cuh"

constexpr unsigned SIGN = 1u << (8 * ELEMENT_BYTES - 1);

// A number that sorts as MLX sorts the element with these bits: both zeros alike, and NaN last.
DEVICE unsigned sort_key(unsigned bits) {
  const float value = element_at(&bits, 0);
  if (value != value) return 0xffffffffu;
  return bits & SIGN ? SIGN - (bits - SIGN) : SIGN + bits;
}

KERNEL(THREADS) KERNEL_NAME(const Element* gates, unsigned* indices, Element* scores) {
  unsigned* keys = reinterpret_cast<unsigned*>(shared_memory());
  float* chosen = reinterpret_cast<float*>(keys + THREADS);
  const int own = threadIdx.x;
  const Offset token = blockIdx.x;
  const char* from = reinterpret_cast<const char*>(gates + token * EXPERTS + min(own, EXPERTS - 1));
  const unsigned bits = load<ELEMENT_BYTES, ELEMENT_BYTES>(from, ELEMENT_BYTES).at[0];
  const float gate = element_at(&bits, 0);
  const unsigned key = keys[own] = sort_key(LARGEST_FIRST ? bits ^ SIGN : bits);
  __syncthreads();
  int place = LARGEST_FIRST ? 0 : TOP_K - EXPERTS;
#pragma unroll 32
  for (int other = 0; other < EXPERTS; ++other)
    place += keys[other] < key || (keys[other] == key && other < own);
  const bool picked = own < EXPERTS && place >= 0 && place < TOP_K;
  if (picked) chosen[place] = gate;
  __syncthreads();
  if (!picked) return;
  const float largest = chosen[LARGEST_FIRST ? 0 : TOP_K - 1];
  const auto weight = [&](float value) { return SOFTMAX ? expf(value - largest) : value; };
  float total = 0.0f;
  for (int i = 0; i < TOP_K; ++i) total += weight(chosen[i]);
  indices[token * TOP_K + place] = own;
  scores[token * TOP_K + place] = to_element(DIVIDED ? weight(gate) / total : gate);
}
