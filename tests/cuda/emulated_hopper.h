// Stands in for kernels/cuda/hopper.cuh. A product reads shared memory, and adds to its sums, only
// when it is waited for.
struct Product { float (*sums)[4]; float rows[2][16]; int at, group; };
struct Products { Product pending[64]; int count, groups; };
static Products products[1024];

inline void start_product(float (*sums)[4], const unsigned (&a)[4], const char* panel, int at) {
  Products& own = products[threadIdx.x];
  Product& product = own.pending[own.count++] = {sums, {}, int(panel - shared) + at, own.groups};
  memcpy(offered_by(threadIdx.x % 32), a, sizeof a);
  meet_warp();
  for (int i = 0; i < 32; ++i) {
    const int side = i / 16, k = i % 16, lane = threadIdx.x % 32 / 4 * 4 + k % 8 / 2;
    product.rows[side][k] = half_at(offered_by(lane)[k / 8 * 2 + side], k % 2);
  }
  meet_warp();
}

// The 128-byte swizzle in NVIDIA's PTX manual: address bits 7 to 9 flip bits 4 to 6.
inline void run_product(const Product& product) {
  for (int i = 0; i < WIDE / 2; ++i) {
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const int at = product.at + 128 * column + 2 * k;
      unsigned short b;
      memcpy(&b, shared + (at ^ (at >> 3 & 0x70)), 2);
      product.sums[i / 4][i % 4] += product.rows[i / 2 % 2][k] * half_at(b, 0);
    }
  }
}

template <class Registers>
void open_products(Registers&) {}
inline void commit_products() { ++products[threadIdx.x].groups; }
inline void show_shared_to_products() {}
inline void meet_block() { __syncthreads(); }
template <int COUNT> void lend_registers() {}
template <int COUNT> void borrow_registers() {}

template <int PENDING>
void wait_for_products() {
  Products& own = products[threadIdx.x];
  int kept = 0;
  for (int i = 0; i < own.count; ++i) {
    if (own.pending[i].group < own.groups - PENDING) run_product(own.pending[i]);
    else own.pending[kept++] = own.pending[i];
  }
  own.count = kept;
  meet_warp();
}

template <class Sums>
void finish_products(Sums&) { wait_for_products<0>(); }
