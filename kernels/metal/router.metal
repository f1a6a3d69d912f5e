// A router's choice from given logits. A threadgroup takes one token.
#include "router.h"

namespace autotune {

METAL_FUNC void read_logits(const device T* logits, threadgroup float* gates, int worker) {
  for (int own = worker; own < EXPERTS; own += THREADS) {
    gates[own] = static_cast<float>(logits[own]);
  }
}

} // namespace autotune
