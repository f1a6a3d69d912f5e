// Stands in for kernels/cuda/hardware.cuh on a CPU. Each thread of a block is a fiber.
// Global reads are checked for bounds and alignment, shared memory starts as NaN, and an
// asynchronous copy lands only when it is waited for.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define KERNEL(threads) static void

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x, y; };
struct Extent { const char *begin, *end; };
struct Copy { char* to; char data[16]; int size, group; };

struct Fiber {
  ucontext_t context;
  char stack[1 << 16];
  Copy copies[2048];
  int copy_count, groups;
  bool done;
  // What this lane offers to the warp's next collective.
  unsigned offered[6];
};

struct Barrier { unsigned waiting, generation; };

static Index threadIdx, blockIdx, gridDim;
static Fiber* fibers;
static ucontext_t scheduler;
static Barrier block_barrier, warp_barriers[32];
static unsigned block_threads;
static unsigned long progress;
static const Extent* extents;
static const char* fault;
alignas(128) static char shared[SHARED_BYTES + 128];

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
// Blocks run one after another, so this needs no more.
template <class T> T atomicCAS(T* at, T expected, T next) {
  const T seen = *at;
  if (seen == expected) *at = next;
  return seen;
}
inline long long wait_for_inputs() { return 0; }
inline void ask_for_line(const void*) {}
inline char* shared_memory() { return shared; }
inline const char* in_registers(const char* pointer) { return pointer; }

static void meet(Barrier& barrier, unsigned count) {
  const unsigned generation = barrier.generation;
  ++progress;
  if (++barrier.waiting == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

inline void __syncthreads() { meet(block_barrier, block_threads); }
inline void meet_warp() { meet(warp_barriers[threadIdx.x / 32], 32); }
inline unsigned* offered_by(int lane) { return fibers[threadIdx.x / 32 * 32 + lane].offered; }

static void checked_read(void* to, const char* from, int bytes) {
  if (reinterpret_cast<size_t>(from) % bytes) fault = "misaligned read";
  for (const Extent* extent = extents; extent->begin; ++extent) {
    if (from >= extent->begin && from + bytes <= extent->end) return (void)memcpy(to, from, bytes);
  }
  fault = "read out of bounds";
}

template <int BYTES, bool ONCE>
void read_global(unsigned* to, const char* from) {
  to[0] = 0;
  checked_read(to, from, BYTES);
}

template <int BYTES>
void copy_async(char* to, const char* from, bool present) {
  Fiber& fiber = fibers[threadIdx.x];
  if (to < shared || to + BYTES > shared + SHARED_BYTES || (to - shared) % BYTES) {
    fault = "bad address in shared memory";
    return;
  }
  Copy& copy = fiber.copies[fiber.copy_count++] = {to, {}, BYTES, fiber.groups};
  if (present) checked_read(copy.data, from, BYTES);
  memset(to, 0xff, BYTES);
}

inline void commit_copies() { ++fibers[threadIdx.x].groups; }

template <int PENDING>
void wait_for_copies() {
  Fiber& fiber = fibers[threadIdx.x];
  int kept = 0;
  for (int i = 0; i < fiber.copy_count; ++i) {
    const Copy copy = fiber.copies[i];
    if (copy.group < fiber.groups - PENDING) memcpy(copy.to, copy.data, copy.size);
    else fiber.copies[kept++] = copy;
  }
  fiber.copy_count = kept;
}

inline unsigned permute(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    const unsigned nibble = selector >> 4 * i & 15, byte = bytes >> nibble % 8 * 8 & 255;
    result |= (nibble & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline float float16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline float half_at(unsigned word, int index) {
  const unsigned short bits = word >> 16 * index;
  return BFLOAT16 ? __uint_as_float(unsigned(bits) << 16) : float16_to_float(bits);
}

inline unsigned to_half(float value) {
  if (!BFLOAT16) return __builtin_bit_cast(unsigned short, _Float16(value));
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned round_to_halves(float low, float high) { return to_half(low) | to_half(high) << 16; }

inline unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
  return round_to_halves(fmaf(half_at(a, 0), half_at(b, 0), half_at(c, 0)),
                         fmaf(half_at(a, 1), half_at(b, 1), half_at(c, 1)));
}

// The fragment layouts of m16n8k16 and m16n8k32 in NVIDIA's PTX manual. A word holds ITEMS numbers,
// and `product` multiplies one of each of two words.
template <int ITEMS, class Sum, class Product>
void multiply_fragments(Sum (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                        Product product) {
  const int lane = threadIdx.x % 32;
  const unsigned own[6] = {a[0], a[1], a[2], a[3], b0, b1};
  memcpy(offered_by(lane), own, sizeof own);
  meet_warp();
  for (int i = 0; i < 4; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8 * ITEMS; ++k) {
      const int t = k / ITEMS % 4, half = k / ITEMS / 4;
      const unsigned left = offered_by(lane / 4 * 4 + t)[half * 2 + i / 2];
      sums[i] += product(left, offered_by(column * 4 + t)[4 + half], k % ITEMS);
    }
  }
  meet_warp();
}

inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_fragments<2>(sums, a, b0, b1, [](unsigned left, unsigned right, int item) {
    return half_at(left, item) * half_at(right, item);
  });
}

inline void mma_bytes(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_fragments<4>(sums, a, b0, b1, [](unsigned left, unsigned right, int item) {
    return (unsigned char)(left >> item * 8) * (signed char)(right >> item * 8);
  });
}

inline void __syncwarp() { meet_warp(); }
inline int __float2int_rn(float value) { return fabsf(value) < 2147483648.0f ? lrintf(value) : 0; }

inline float from_lane_xor(float value, int mask) {
  offered_by(threadIdx.x % 32)[0] = __builtin_bit_cast(unsigned, value);
  meet_warp();
  value = __uint_as_float(offered_by(threadIdx.x % 32 ^ mask)[0]);
  meet_warp();
  return value;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

inline unsigned __ballot_sync(unsigned, bool vote) {
  offered_by(threadIdx.x % 32)[0] = vote;
  meet_warp();
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= offered_by(lane)[0] << lane;
  meet_warp();
  return votes;
}
