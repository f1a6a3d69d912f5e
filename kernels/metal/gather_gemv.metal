// An expert product for few tokens, in any order. Each layer of the grid is one choice's GEMV, and
// each `fanout` choices share a row of x.
#include "gemv.h"
#include "stack.h"

namespace autotune {

template <typename Indices>
METAL_FUNC void compute_tiles(
    const thread Operands& stacks,
    Indices indices,
    int fanout,
    threadgroup float* staging,
    uint3 group,
    int simd,
    int lane) {
  const int choice = int(group.z);
  const Operands own = with_expert(stacks, expert_at(indices, choice), choice / fanout, choice, 1);
  const Tile tile = split_k_tile(own, uint3(0u, group.y, 0u), simd);
  const Sums sums = lane_sums(own, tile, simd, lane);
  reduce_lanes(own, tile, sums, staging, simd, lane);
}

} // namespace autotune
