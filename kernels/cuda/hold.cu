// Spins for `wait` nanoseconds once `after` has been computed, and then reads the GPU's clock.
// Meanwhile the host issues what follows, which therefore runs with no gaps.
extern "C" __global__ void KERNEL_NAME(const void* after, const unsigned long long* wait,
                                       unsigned long long* began) {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  const unsigned long long until = now + *wait;
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now < until);
  *began = now;
}
