// Holds MLX's stream until a graph, which has already been submitted, has run.
#include "graph_state.cuh"

// No step takes a minute. After that, an error is better than a card that never answers.
constexpr unsigned long long PATIENCE_NS = 60000000000ull;

__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void KERNEL_NAME(const void* fed, void* waited, int low, int high) {
  volatile unsigned* state = state_at(low, high);
  const unsigned long long began = nanoseconds();
  while (*state != DONE) {
    if (nanoseconds() - began > PATIENCE_NS) __trap();
    __nanosleep(100);
  }
  *state = IDLE;
}
