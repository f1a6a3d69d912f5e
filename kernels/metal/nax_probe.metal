// Computes a * b + c on the matrix units in every way that our kernels do, to show that this
// system compiles them and that this chip's lanes hold the elements that nax_mma.h says.
// a is 16x16, and b, c and each result are 16x32.
#include "nax_mma.h"

namespace autotune {

template <typename U, bool LEFT_ALONG_K, bool RIGHT_ALONG_K>
METAL_FUNC void probe_one(
    const device float* a,
    const device float* b,
    const device float* c,
    device float* result,
    int lane) {
  U left[8];
  U right[16];
  float sums[16];
  int places[16];
  UNROLLED for (int i = 0; i < 16; i++) {
    const int line = nax_line(lane) + i % 8 / 4 * 8;
    const int along = nax_offset(lane) + i % 4;
    places[i] = 32 * line + i / 8 * 16 + along;
    left[i % 8] = static_cast<U>(a[LEFT_ALONG_K ? 16 * line + along : 16 * along + line]);
    right[i] = static_cast<U>(b[RIGHT_ALONG_K ? 32 * along + i / 8 * 16 + line : places[i]]);
    sums[i] = c[places[i]];
  }
  nax_multiply_add<LEFT_ALONG_K, RIGHT_ALONG_K>(sums, left, right);
  UNROLLED for (int i = 0; i < 16; i++) {
    result[places[i]] = sums[i];
  }
}

// Leaves four results.
template <typename U>
METAL_FUNC void probe(
    const device float* a,
    const device float* b,
    const device float* c,
    device float* results,
    int lane) {
  probe_one<U, true, true>(a, b, c, results, lane);
  probe_one<U, true, false>(a, b, c, results + 512, lane);
  probe_one<U, false, true>(a, b, c, results + 1024, lane);
  probe_one<U, false, false>(a, b, c, results + 1536, lane);
}

} // namespace autotune
