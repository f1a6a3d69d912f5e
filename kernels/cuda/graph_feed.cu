// Writes the addresses of its arrays to a table, for graph_entry.cuh. MLX launches it, so
// they are the addresses of this very step. With `starts`, it then lets the graph run.
#include "graph_state.cuh"

#define TIMES_1(F, name) F(name)
#define TIMES_2(F, name) TIMES_1(F, name##0) TIMES_1(F, name##1)
#define TIMES_4(F, name) TIMES_2(F, name##0) TIMES_2(F, name##1)
#define TIMES_8(F, name) TIMES_4(F, name##0) TIMES_4(F, name##1)
#define TIMES_16(F, name) TIMES_8(F, name##0) TIMES_8(F, name##1)
#define TIMES_32(F, name) TIMES_16(F, name##0) TIMES_16(F, name##1)
#define TIMES_64(F, name) TIMES_32(F, name##0) TIMES_32(F, name##1)
#define TIMES_128(F, name) TIMES_64(F, name##0) TIMES_64(F, name##1)
#define TIMES_256(F, name) TIMES_128(F, name##0) TIMES_128(F, name##1)

// MLX passes each array as a parameter of its own. HAS_N is 1 for each power of two in their count.
#define SOME_0(count, F)
#define SOME_1(count, F) TIMES_##count(F, p##count##_)
#define CHOSEN(flag) SOME_##flag
#define CHOOSE(flag) CHOSEN(flag)
#define SOME(count, F) CHOOSE(HAS_##count)(count, F)
#define EACH(F)                                                                    \
  SOME(1, F) SOME(2, F) SOME(4, F) SOME(8, F) SOME(16, F) SOME(32, F) SOME(64, F) \
  SOME(128, F) SOME(256, F)

#define PARAMETER(name) void *name,
#define STORE(name) *next++ = name;

extern "C" __global__ void KERNEL_NAME(EACH(PARAMETER) int low, int high, int first, int starts) {
  void** next = table_at(low, high) + first;
  EACH(STORE)
  if (starts) {
    __threadfence_system();
    *state_at(low, high) = FED;
  }
}
