// Stands in for kernels/cuda/attention_hopper.cuh.

inline void start_row_product(float (*sums)[4], const unsigned (&a)[4], const char* panel, int at) {
  for (int j = 0; j < 8; ++j) {
    unsigned b[2] = {};
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int column = 8 * j + threadIdx.x % 32 / 4;
      const int byte = int(panel - shared) + at + 128 * row + 2 * column;
      memcpy(reinterpret_cast<char*>(b) + 2 * i, shared + (byte ^ (byte >> 3 & 0x70)), 2);
    }
    mma(sums[j], a, b[0], b[1]);
  }
}

template <class Registers, class Sums>
void open_products(Registers&, Sums&) {}
