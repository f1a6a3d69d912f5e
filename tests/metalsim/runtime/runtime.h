// The runtime's shared state. Each launch has a process of its own, so state is global.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../include/sim/calls.h"

#pragma GCC visibility push(hidden)
#define EXPORT __attribute__((visibility("default")))

enum { MAX_THREADS = 1024, MAX_FRAMES = 32, STACK_BYTES = 257 * 1024 + 64 };

// The chain of calls that led somewhere, innermost first.
typedef struct {
  uint64_t depth;
  uintptr_t frames[MAX_FRAMES];
} Trace;

// Finding, Report, Buffer and Launch are mirrored in launch.py.
typedef struct {
  char kind[32];
  char message[400];
  Trace trace;
} Finding;

typedef struct {
  uintptr_t image;
  uint64_t finished;
  Finding error, warning;
} Report;

typedef struct {
  const char* name;
  char* data;
  uint64_t size;
  uint64_t origin;        // Where the kernel's pointer lies in the data: strides can be negative.
  uint64_t misalignment;  // Of the data's first byte.
  uint64_t item_size;
  bool output, initialised;
} Buffer;

typedef struct {
  const char* library;
  Buffer* buffers;
  Report* report;
  uint32_t buffer_count, seconds;
  uint32_t grid[3], group[3];
} Launch;

// What the kernel's entry point reads its attributes from. translate.py knows the order.
typedef struct {
  uint32_t in_grid[3], in_group[3], group[3], groups[3], grid[3], group_size[3], full_size[3];
  uint32_t zero[3], index, lane, simdgroup, simdgroups, full_simdgroups, width;
} Position;

typedef struct Thread Thread;
typedef void Entry(void** buffers, const Position* position);
// Carries out one simd function for all the lanes that wait at it; the others are NULL.
typedef void Collective(Thread* lanes[SIM_LANES]);
typedef enum { READY, AT_COLLECTIVE, AT_BARRIER, DONE } State;

struct Thread {
  void* stack_pointer;
  char* stack;
  State state;
  uint32_t id;  // MAX_THREADS times the group's number, plus the index in the group.
  Position position;
  Trace waiting_at;
  Collective* collective;
  void* request;
};

// scheduler.c
extern Thread* current;
void run_grid(const Launch* launch, Entry* entry, void** buffers);
void wait_for_lanes(Collective* collective, void* request);

// memory.c
void reserve_memory(uintptr_t image_start, uintptr_t image_end);
void* place_buffer(const Buffer* buffer);
void collect_outputs(const Launch* launch);
void check_access(const void* address, size_t size, bool write);
void settle_write(void);
void order_threadgroup(int fences);
void order_simdgroup(uint32_t simdgroup, int fences);
const char* describe_address(const void* address);

// report.c. A NULL trace stands for the running thread's.
extern Report* report;
void capture(Trace* trace, void* frame);
_Noreturn void fail_at(const Trace* trace, const char* kind, const char* format, ...);
void warn_at(const Trace* trace, const char* message);
#define fail(...) fail_at(NULL, __VA_ARGS__)

static inline bool is_private(const void* address) {
  return (uintptr_t)address - (uintptr_t)current->stack < STACK_BYTES;
}

#pragma GCC visibility pop
