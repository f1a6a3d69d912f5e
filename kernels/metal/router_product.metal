// A router's norm and product, before its choice in the same launch. A threadgroup takes one token,
// so none waits for another. Each simdgroup takes TILE_COLUMNS experts at a time.
#include "router.h"
#include "tile.h"

namespace autotune {

static_assert(K % VECTOR == 0, "every run ends by K");

// Rounded twice, as MLX does it, since the experts read this row too.
METAL_FUNC void normalize(
    const thread Operands& operands,
    device T* normed,
    threadgroup T* row,
    threadgroup float* squares,
    int worker) {
  float total = 0.0f;
  for (int k = worker; k < K; k += THREADS) {
    const float value = static_cast<float>(operands.x[k]);
    total = fma(value, value, total);
  }
  total = simd_sum(total);
  if (worker % 32 == 0) {
    squares[worker / 32] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  total = simd_sum(worker % 32 < SIMDGROUPS ? squares[worker % 32] : 0.0f);
  const float inverse = metal::precise::rsqrt(total / float(K) + EPSILON);
  for (int k = worker; k < K; k += THREADS) {
    const T unit = static_cast<T>(static_cast<float>(operands.x[k]) * inverse);
    const T value = static_cast<T>(float(unit) * PLUS_OFFSET(static_cast<float>(operands.norm_weight[k])));
    row[k] = value;
    normed[k] = value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <bool WHOLE>
METAL_FUNC void add_products(
    thread float* sums, const thread WeightMatrix& matrix, const threadgroup T* row, int lane) {
  for (int k = lane * VECTOR; k < K; k += 32 * VECTOR) {
    WeightRun<VECTOR> runs[TILE_COLUMNS];
    UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
      load<WHOLE>(runs[c], matrix, c, k);
    }
    UNROLLED for (int i = 0; i < VECTOR; i++) {
      const float input = static_cast<float>(row[k + i]);
      UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
        sums[c] = fma(input, element<float>(runs[c], i), sums[c]);
      }
    }
  }
}

// `operands.x`, `normed` and `logits` are this token's.
METAL_FUNC void compute_logits(
    const thread Operands& operands,
    device T* normed,
    device T* logits,
    threadgroup T* row,
    threadgroup float* squares,
    threadgroup float* gates,
    int worker) {
  normalize(operands, normed, row, squares, worker);
  const int lane = worker % 32;
  for (int index = worker / 32; index < COLUMN_TILES; index += SIMDGROUPS) {
    const Tile tile = tile_at(operands, uint(index), 0u);
    WeightMatrix matrix;
    view_weight(matrix, tile, 0);
    float sums[TILE_COLUMNS] = {0.0f};
    if (matrix.wide) {
      add_products<true>(sums, matrix, row, lane);
    } else {
      add_products<false>(sums, matrix, row, lane);
    }
    UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
      const float sum = simd_sum(sums[c]);
      if (lane == 0 && c < tile.columns) {
        const int expert = tile.column + c;
        const T logit = static_cast<T>(BIAS ? sum + float(tile.weights[0].bias[expert]) : sum);
        logits[expert] = logit;
        gates[expert] = static_cast<float>(logit);
      }
    }
  }
}

} // namespace autotune
