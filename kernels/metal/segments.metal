// Cuts an expert product's rows into segments, for a grouped GEMM: runs of one expert, at most
// HEIGHT rows long. It does not trust the rows to be sorted; if they are not, the runs are short.
//
// The table's entries are pairs. The first counts the segments, each next one holds a segment's
// first row and expert, and the rest hold m. One threadgroup does it all, 32 rows to a thread.
#include "common.h"
#include "routing.h"

namespace autotune {

// Leaves each thread's value, joined with those of the threads before it, in `values`.
template <bool ADD>
METAL_FUNC void scan(threadgroup int* values, int own, int value) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  values[own] = value;
  for (int distance = 1; distance < THREADS; distance *= 2) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const int before = own >= distance ? values[own - distance] : 0;
    value = ADD ? before + value : max(before, value);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    values[own] = value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Bit i says whether row `first` + i starts a run.
template <typename Indices>
METAL_FUNC uint run_starts(Indices indices, int first, int m) {
  uint starts = 0u;
  int last = expert_at(indices, min(max(first - 1, 0), m - 1));
  UNROLLED for (int i = 0; i < 32; i++) {
    const int expert = expert_at(indices, min(first + i, m - 1));
    starts |= uint(expert != last) << i;
    last = expert;
  }
  return starts;
}

template <typename Indices>
METAL_FUNC void cut_segments(
    Indices indices, device uint* table, int m, threadgroup int* values, int own) {
  int open_run = 0;
  int count = 0;
  for (int round_first = 0; round_first < m; round_first += 32 * THREADS) {
    const int first = round_first + 32 * own;
    const uint runs = run_starts(indices, first, m);
    scan<false>(values, own, runs != 0u ? first + 31 - int(clz(runs)) : open_run);
    int run = own > 0 ? values[own - 1] : open_run;
    open_run = values[THREADS - 1];
    uint cuts = 0u;
    for (int i = 0; i < min(32, m - first); i++) {
      run = (runs >> i & 1u) != 0u ? first + i : run;
      cuts |= uint((first + i - run) % HEIGHT == 0) << i;
    }
    scan<true>(values, own, int(popcount(cuts)));
    device uint* entry = table + 2 * (1 + count + values[own] - int(popcount(cuts)));
    count += values[THREADS - 1];
    for (; cuts != 0u; cuts &= cuts - 1u, entry += 2) {
      const int row = first + int(ctz(cuts));
      entry[0] = uint(row);
      entry[1] = uint(expert_at(indices, row));
    }
  }
  if (own < 2) {
    table[own] = uint(count);
  }
  for (int i = 2 * (1 + count) + own; i < 2 * (m + SPARE_ENTRIES); i += THREADS) {
    table[i] = uint(m);
  }
}

} // namespace autotune
