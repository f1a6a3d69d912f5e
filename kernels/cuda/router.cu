// A router's choice from given logits. A block takes one token.
#include "router.cuh"

static_assert(sizeof(Choosing) <= SHARED_BYTES, "it must be provided");

KERNEL(THREADS)
KERNEL_NAME(const Element* logits CORRECTION_INPUT SCALES_INPUT, unsigned* indices) {
  Choosing& shared = *reinterpret_cast<Choosing*>(shared_memory());
  if (threadIdx.x < EXPERTS)
    shared.values[threadIdx.x] = read_element(logits + Offset(blockIdx.x) * EXPERTS + threadIdx.x);
  __syncthreads();
  choose(shared, correction, expert_scales, indices);
}
