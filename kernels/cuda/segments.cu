// Cuts an expert product's rows into segments, for a grouped GEMM: runs of one expert, at most
// HEIGHT rows long. It does not trust the rows to be sorted; if they are not, the runs are short.
//
// Entry 0 of the table holds their number. Each later one holds a segment's first row and expert,
// and the last holds m. It is one block, whose threads take 32 rows each in a round.
#include "routing.cuh"

// Each thread's value joined with those of the threads before it, left in shared memory.
template <class Join>
DEVICE const int* scan(int value, Join join) {
  int* values = reinterpret_cast<int*>(shared_memory());
  const int own = threadIdx.x;
  __syncthreads();
  values[own] = value;
#pragma unroll
  for (int distance = 1; distance < THREADS; distance *= 2) {
    __syncthreads();
    if (own >= distance) value = join(values[own - distance], value);
    __syncthreads();
    values[own] = value;
  }
  __syncthreads();
  return values;
}

// Bit i says whether this thread's row i starts a run. A warp reads its lanes' rows together.
DEVICE unsigned run_starts(const unsigned* indices, int warp_first, int m, int experts) {
  unsigned own = 0;
  if (warp_first >= m) return own;
#pragma unroll 16
  for (int owner = 0; owner < 32; ++owner) {
    const int row = warp_first + 32 * owner + threadIdx.x % 32, safe = min(row, m - 1);
    const bool changes =
        expert_at(indices, safe, experts) != expert_at(indices, max(safe - 1, 0), experts);
    const unsigned starts = lanes_where(row < m && changes);
    if (owner == threadIdx.x % 32) own = starts;
  }
  return own;
}

KERNEL(THREADS) KERNEL_NAME(const unsigned* indices, uint2* table, int m, int experts) {
  const int own = threadIdx.x;
  int open_run = 0, count = 0;
  for (int round_first = 0; round_first < m; round_first += 32 * THREADS) {
    const int first = round_first + 32 * own;
    const unsigned runs = run_starts(indices, round_first + own / 32 * 1024, m, experts);
    const int* latest =
        scan(runs ? first + 31 - __clz(runs) : open_run, [](int a, int b) { return max(a, b); });
    int run = own ? latest[own - 1] : open_run;
    open_run = latest[THREADS - 1];
    unsigned cuts = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (runs >> i & 1) run = first + i;
      if (first + i < m && unsigned(first + i - run) % HEIGHT == 0) cuts |= 1u << i;
    }
    const int* totals = scan(__popc(cuts), [](int a, int b) { return a + b; });
    int entry = 1 + count + totals[own] - __popc(cuts);
    count += totals[THREADS - 1];
    for (; cuts; cuts &= cuts - 1) {
      const int row = first + __ffs(cuts) - 1;
      table[entry++] = {unsigned(row), unsigned(expert_at(indices, row, experts))};
    }
  }
  if (own == 0) table[0] = {unsigned(count), 0}, table[1 + count] = {unsigned(m), 0};
}
