// Runs each thread of a group as a fiber, until it ends or waits for others.
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

Thread* current;
static Thread threads[MAX_THREADS];
static void* scheduler_stack;
static Entry* kernel_entry;
static void** kernel_buffers;

enum { SAVED_REGISTERS = 6 };

__attribute__((naked, noinline)) static void switch_stack(void** save, void* resume) {
  __asm__(
      "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void suspend(State state) {
  settle_write();
  current->state = state;
  switch_stack(&current->stack_pointer, scheduler_stack);
}

static void thread_main(void) {
  kernel_entry(kernel_buffers, &current->position);
  suspend(DONE);
}

void wait_for_lanes(Collective* collective, void* request) {
  current->collective = collective;
  current->request = request;
  capture(&current->waiting_at, __builtin_frame_address(0));
  suspend(AT_COLLECTIVE);
}

EXPORT void sim_threadgroup_barrier(int fences) {
  current->request = &fences;
  capture(&current->waiting_at, __builtin_frame_address(0));
  suspend(AT_BARRIER);
}

// Unoptimised code is laid out in source order, so the lower chain of calls comes first.
static int compare_places(const Trace* a, const Trace* b) {
  for (uint64_t i = 1; i <= a->depth && i <= b->depth; i++) {
    uintptr_t left = a->frames[a->depth - i], right = b->frames[b->depth - i];
    if (left != right) return left < right ? -1 : 1;
  }
  return 0;
}

// Lanes that have diverged rejoin because the ones furthest behind always go first.
static void run_simdgroup(Thread* lanes, uint32_t count) {
  for (;;) {
    Thread* first = NULL;
    for (Thread* lane = lanes; lane < lanes + count; lane++) {
      if (lane->state == READY) {
        current = lane;
        switch_stack(&scheduler_stack, lane->stack_pointer);
      }
      if (lane->state != AT_COLLECTIVE) continue;
      if (!first || compare_places(&lane->waiting_at, &first->waiting_at) < 0) first = lane;
    }
    if (!first) return;
    Thread* active[SIM_LANES] = {0};
    for (uint32_t i = 0; i < count; i++) {
      if (lanes[i].state != AT_COLLECTIVE) continue;
      if (compare_places(&lanes[i].waiting_at, &first->waiting_at) != 0) continue;
      active[i] = &lanes[i];
      lanes[i].state = READY;
    }
    current = first;
    first->collective(active);
  }
}

// Returns whether any thread was waiting.
static bool release_barrier(uint32_t count) {
  Thread* first = NULL;
  uint32_t waiting = 0;
  for (Thread* thread = threads; thread < threads + count; thread++) {
    if (thread->state != AT_BARRIER) continue;
    if (!first) first = thread;
    if (compare_places(&thread->waiting_at, &first->waiting_at) != 0) {
      current = thread;
      fail_at(
          &thread->waiting_at, "divergence", "thread %u waits at a different barrier from this one",
          first->position.index);
    }
    thread->state = READY;
    waiting++;
  }
  if (!first) return false;
  // Only a warning, because MLX's own gemv does it.
  if (waiting < count) {
    warn_at(&first->waiting_at, "some threads of the group skip this barrier");
  }
  order_threadgroup(*(int*)first->request);
  return true;
}

static void start_thread(Thread* thread, uint32_t id, Position position) {
  uint32_t index = id % MAX_THREADS, rest = index;
  for (int axis = 0; axis < 3; axis++) {
    position.in_group[axis] = rest % position.group_size[axis];
    rest /= position.group_size[axis];
    position.in_grid[axis] =
        position.group[axis] * position.full_size[axis] + position.in_group[axis];
  }
  position.index = index;
  position.lane = index % SIM_LANES;
  position.simdgroup = index / SIM_LANES;

  // What switch_stack pops: zeroed registers, then thread_main as if it had just been called.
  void** top = (void**)(thread->stack + STACK_BYTES) - 2 - SAVED_REGISTERS;
  memset(top, 0, (2 + SAVED_REGISTERS) * sizeof *top);
  top[SAVED_REGISTERS] = thread_main;
  thread->stack_pointer = top;
  thread->state = READY;
  thread->id = id;
  thread->position = position;
}

static uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
static uint32_t steps(uint32_t size, uint32_t step) { return (size + step - 1) / step; }
static uint32_t volume(const uint32_t size[3]) { return size[0] * size[1] * size[2]; }

static void run_group(uint32_t number, Position position) {
  for (uint32_t axis = 0, rest = number; axis < 3; axis++) {
    uint32_t full = position.full_size[axis];
    position.group[axis] = rest % position.groups[axis];
    rest /= position.groups[axis];
    // The grid counts threads, so a group at its edge can be partial.
    position.group_size[axis] = smaller(full, position.grid[axis] - position.group[axis] * full);
  }
  uint32_t count = volume(position.group_size);
  position.simdgroups = steps(count, SIM_LANES);
  for (uint32_t i = 0; i < count; i++)
    start_thread(&threads[i], number * MAX_THREADS + i, position);
  do {
    for (uint32_t i = 0; i < count; i += SIM_LANES) {
      run_simdgroup(&threads[i], smaller(SIM_LANES, count - i));
    }
  } while (release_barrier(count));
}

void run_grid(const Launch* launch, Entry* entry, void** buffers) {
  kernel_entry = entry;
  kernel_buffers = buffers;
  if (!volume(launch->grid)) return;
  Position position = {.width = SIM_LANES};
  for (int axis = 0; axis < 3; axis++) {
    position.grid[axis] = launch->grid[axis];
    position.full_size[axis] = smaller(launch->group[axis], launch->grid[axis]);
    position.groups[axis] = steps(launch->grid[axis], position.full_size[axis]);
  }
  uint32_t count = volume(position.full_size);
  position.full_simdgroups = steps(count, SIM_LANES);
  char* stacks = mmap(
      NULL, (size_t)count * STACK_BYTES, PROT_READ | PROT_WRITE,
      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) fail("crash", "the simulator has no memory for stacks");
  madvise(stacks, (size_t)count * STACK_BYTES, MADV_NOHUGEPAGE);
  for (uint32_t i = 0; i < count; i++) threads[i].stack = stacks + (size_t)i * STACK_BYTES;
  for (uint32_t number = 0; number < volume(position.groups); number++) run_group(number, position);
  current = NULL;
}
