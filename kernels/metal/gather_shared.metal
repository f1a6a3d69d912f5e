// The first products of routed and of shared experts, for few tokens. Each token has a layer of the
// grid for each of its `fanout` choices, and then one for each shared expert.
#include "gemv.h"
#include "stack.h"

namespace autotune {

template <typename Indices>
METAL_FUNC void compute_tiles(
    const thread Operands& stacks,
    const thread Operands& shared,
    Indices indices,
    int fanout,
    threadgroup float* staging,
    uint3 group,
    int simd,
    int lane) {
  const int token = int(group.z) / (fanout + SHARED);
  const int slot = int(group.z) % (fanout + SHARED);
  const int choice = token * fanout + min(slot, fanout - 1);
  Operands own = with_expert(stacks, expert_at(indices, choice), token, choice, 1);
  if (slot >= fanout) {
    own = with_expert(shared, slot - fanout, token, token * SHARED + slot - fanout, 1);
  }
  const Tile tile = split_k_tile(own, uint3(0u, group.y, 0u), simd);
  const Sums sums = lane_sums(own, tile, simd, lane);
  reduce_lanes(own, tile, sums, staging, simd, lane);
  // RELU stands for its square here. Each thread squares what it has just stored.
  const int stored = RELU && tile.rows > 0 ? tile.columns : 0;
  for (int column = simd % SPLIT * 32 + lane; column < stored; column += SPLIT * 32) {
    const float y = static_cast<float>(own.weights[0].out[tile.column + column]);
    own.weights[0].out[tile.column + column] = static_cast<T>(y * y);
  }
}

} // namespace autotune
