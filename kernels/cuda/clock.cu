// Reads the GPU's nanosecond clock once `after` has been computed, and subtracts `since`.
extern "C" __global__ void KERNEL_NAME(const void* after, const unsigned long long* since,
                                       unsigned long long* elapsed) {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  *elapsed = now - *since;
}
