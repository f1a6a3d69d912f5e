// Weights that are stacks of matrices, one for each expert.
#pragma once
#include "routing.h"
#include "tile.h"

namespace autotune {

// The plain product of one expert: `rows` of x from `source` on, stored from row `target` on.
METAL_FUNC Operands with_expert(
    const thread Operands& stacks, int expert, int source, int target, int rows) {
  Operands own = stacks;
  const long columns = long(expert) * stacks.weights[0].width;
  UNROLLED for (int part = 0; part < PARTS; part++) {
#if AUTOTUNE_PACKED
    own.weights[part].values += columns * (K * BITS / 32);
    own.weights[part].scales += columns * (K / GROUP);
    own.weights[part].biases += AFFINE ? columns * (K / GROUP) : long(0);
#else
    own.weights[part].values += columns * K;
#endif
    own.weights[part].bias += EXPERT_BIAS ? columns : long(0);
  }
  const long before = long(target) * stacks.weights[0].width;
  own.x += long(source) * K;
  own.weights[0].out += before;
  own.residual += RESIDUAL ? before : long(0);
  own.m = rows;
  return own;
}

} // namespace autotune
