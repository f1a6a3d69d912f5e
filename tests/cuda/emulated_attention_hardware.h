// Stands in for kernels/cuda/attention_hardware.cuh.

// The layout of ldmatrix in NVIDIA's PTX manual.
template <bool TRANSPOSED>
void load_matrices(unsigned (&to)[4], const char* row) {
  const int lane = threadIdx.x % 32;
  if (row < shared || row + 16 > shared + SHARED_BYTES || (row - shared) % 16) {
    fault = "bad address in shared memory";
    row = shared;
  }
  memcpy(offered_by(lane), row, 16);
  meet_warp();
  for (int i = 0; i < 4; ++i) {
    const auto column = [&](int down) {
      return offered_by(8 * i + lane % 4 * 2 + down)[lane / 8] >> lane / 4 % 2 * 16 & 0xffff;
    };
    to[i] = TRANSPOSED ? column(0) | column(1) << 16 : offered_by(8 * i + lane / 4)[lane % 4];
  }
  meet_warp();
}

inline int warp_index() { return threadIdx.x / 32; }
inline float two_to_the(float x) { return exp2f(x); }

inline float inverse_root(float x) { return 1.0f / sqrtf(x); }
// The hardware's lose all accuracy for large angles.
inline float near_sine(float angle) { return fabsf(angle) < 100.0f ? sinf(angle) : NAN; }
inline float near_cosine(float angle) { return fabsf(angle) < 100.0f ? cosf(angle) : NAN; }
inline unsigned long long count_in_order(unsigned long long* counter) { return (*counter)++; }

inline float4 read_coherent(const float* from) {
  if (reinterpret_cast<size_t>(from) % 16) fault = "misaligned read";
  return {from[0], from[1], from[2], from[3]};
}
