// Runs the kernel above over its grid. Each warp goes as far as it can before the next starts,
// so that a missing barrier shows as a wrong result.
static const size_t* arguments;

template <class T>
static T argument(size_t word) { return (T)word; }

template <>
float argument<float>(size_t word) { return __uint_as_float(word); }

template <class... Parameters>
static void call_with_arguments(void (*function)(Parameters...)) {
  int next = 0;
  // Braces evaluate in order.
  struct Caller { Caller(void (*f)(Parameters...), Parameters... values) { f(values...); } };
  Caller{function, argument<Parameters>(arguments[next++])...};
}

static void run_fiber() {
  call_with_arguments(KERNEL_NAME);
  fibers[threadIdx.x].done = true;
  ++progress;
}

static void run_warp(unsigned warp) {
  for (unsigned long before = -1; before != progress;) {
    before = progress;
    for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; ++threadIdx.x) {
      if (!fibers[threadIdx.x].done) swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
  }
}

static void run_block() {
  memset(shared, 0xff, sizeof shared);
  for (Fiber* fiber = fibers; fiber < fibers + block_threads; ++fiber) {
    fiber->copy_count = fiber->groups = fiber->done = 0;
    getcontext(&fiber->context);
    fiber->context.uc_stack = {fiber->stack, 0, sizeof fiber->stack};
    fiber->context.uc_link = &scheduler;
    makecontext(&fiber->context, run_fiber, 0);
  }
  for (unsigned long before = -1; before != progress;) {
    before = progress;
    for (unsigned warp = 0; warp < block_threads / 32; ++warp) run_warp(warp);
  }
  for (unsigned thread = 0; thread < block_threads; ++thread) {
    if (!fibers[thread].done) fault = "a barrier that not every thread reached";
  }
  for (int byte = SHARED_BYTES; byte < sizeof shared; ++byte) {
    if (shared[byte] != char(0xff)) fault = "write past shared memory";
  }
}

// Returns the fault that was seen, or null. `readable` ends with an empty extent.
extern "C" const char* launch(const size_t* values, const Extent* readable, int across, int down,
                              int threads, int first_block) {
  arguments = values, extents = readable, block_threads = threads, fault = nullptr;
  gridDim = {unsigned(across), unsigned(down)};
  fibers = static_cast<Fiber*>(malloc(threads * sizeof(Fiber)));
  for (int block = first_block; block < across * down && !fault; ++block) {
    blockIdx = {unsigned(block % across), unsigned(block / across)};
    run_block();
  }
  free(fibers);
  return fault;
}
