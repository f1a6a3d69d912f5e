// Attention over a cache that already holds every key.
#include "attention.h"

namespace autotune {

constant constexpr int STAGED_ITEMS = QUERY_ITEMS;

struct Inputs {
  Call call;
};

METAL_FUNC void compute(
    const thread Inputs& inputs, Team team, threadgroup T* staged, threadgroup float* scores,
    threadgroup float* factors) {
  const thread Call& call = inputs.call;
  for (int i = 32 * team.simd + team.lane; i < team.count * HEAD_SIZE; i += THREADS) {
    const int row = team.first_row + i / HEAD_SIZE, item = i % HEAD_SIZE;
    const Line<T> query = line_of(call.queries, team.batch, row / call.rows, row % call.rows);
    staged[query_index(i / HEAD_SIZE, item)] = query.first[item * query.step];
  }
  const Head keys = head_of(call.keys, team.batch, team.head);
  const Head values = head_of(call.values, team.batch, team.head);
  attend(call, team, keys, values, staged, scores, factors);
}

} // namespace autotune
