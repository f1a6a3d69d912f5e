// The memory through which MLX's stream and a graph's take turns: a state, and then the table.
#pragma once

enum State : unsigned { IDLE, FED, DONE };

// MLX passes only scalars of 32 bits, so an address comes in two halves.
__device__ volatile unsigned* state_at(unsigned low, unsigned high) {
  return reinterpret_cast<unsigned*>(static_cast<unsigned long long>(high) << 32 | low);
}

// It starts on another line of the cache, since the state is polled.
__device__ void** table_at(unsigned low, unsigned high) {
  return reinterpret_cast<void**>(const_cast<unsigned*>(state_at(low, high)) + 32);
}
