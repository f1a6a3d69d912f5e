// The link of a timed chain: a copy of x, launched only once the AFTER other inputs are ready.
// It is one node for the host to handle, where the same in MLX's operations is three.
static_assert(AFTER >= 1 && AFTER <= 5, "each output of a call needs a parameter here");

extern "C" __global__ void KERNEL_NAME(const uint4* x,
#if AFTER > 4
                                       const void*,
#endif
#if AFTER > 3
                                       const void*,
#endif
#if AFTER > 2
                                       const void*,
#endif
#if AFTER > 1
                                       const void*,
#endif
                                       const void*, uint4* out, int pieces, int last_bytes) {
  const int piece = blockIdx.x * blockDim.x + threadIdx.x;
  if (piece < pieces) out[piece] = x[piece];
  if (piece < last_bytes) {
    reinterpret_cast<char*>(out + pieces)[piece] = reinterpret_cast<const char*>(x + pieces)[piece];
  }
}
