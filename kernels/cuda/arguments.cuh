// The parameter list that every product kernel takes, and a block's place among the weights.
//
// Kernels work on pairs of weight rows. A pair is two neighbouring output columns, or under
// a gate the gate and up rows of one column, so that one thread ends up holding both.
#pragma once
#include "unpack.cuh"

struct Weight {
  const char *values, *scales, *biases;
  const Element* bias;
  Element* out;
  int n;
};

struct Call {
  const char* x;
  Weight weights[4];
  const Element* residual;
  int m;
};

#define KEEP(...) __VA_ARGS__
#define DROP(...)
#define CHOOSE_0 DROP
#define CHOOSE_1 KEEP
#define CHOOSE(flag) CHOOSE_##flag
// IF(FLAG)(text) is the text when FLAG is 1, and nothing when it is 0.
#define IF(flag) CHOOSE(flag)

#define AFTER_TWO(F) IF(THIRD_WEIGHT)(F(2)) IF(FOURTH_WEIGHT)(F(3))
#define EACH_WEIGHT(F) F(0) IF(SECOND_WEIGHT)(F(1)) AFTER_TWO(F)
#define EACH_OUTPUT(F) F(0) IF(SECOND_OUTPUT)(F(1)) AFTER_TWO(F)

#define WEIGHT_INPUTS(i)                                                                  \
  , const char* values##i IF(SCALED)(, const char* scales##i) IF(AFFINE)(, const char* biases##i) \
      BIAS_INPUT(i)
#define BIAS_INPUT(i) IF(WITH_BIAS)(, const Element* bias##i)
#define RESIDUAL_INPUT IF(WITH_RESIDUAL)(, const Element* residual)
#define OUTPUT(i) , Element* out##i
#define WIDTH(i) , int n##i

// MLX passes inputs, then outputs, then scalars.
#define INPUTS const char* x EACH_WEIGHT(WEIGHT_INPUTS) RESIDUAL_INPUT
#define SIZES , int m EACH_WEIGHT(WIDTH)

#define TAKE_PACKED(i)                    \
  call.weights[i].values = values##i;     \
  IF(SCALED)(call.weights[i].scales = scales##i;) IF(AFFINE)(call.weights[i].biases = biases##i;)
#define TAKE_BIAS(i) IF(WITH_BIAS)(call.weights[i].bias = bias##i;)
#define TAKE_WIDTH(i) call.weights[i].n = n##i;

#if ONE_BUFFER
#define OUTPUTS OUTPUT(0)
#define TAKE_OUTPUT(i) \
  call.weights[i].out = out0, out0 = next_piece<Element>(out0, Offset(m) * n##i);
#else
#define OUTPUTS EACH_OUTPUT(OUTPUT)
#define TAKE_OUTPUT(i) call.weights[i].out = out##i;
#endif

// Each copies some of the kernel's parameters into a `Call` named `call`.
#define TAKE_SIZES call.m = m; EACH_WEIGHT(TAKE_WIDTH)
#define TAKE_OPERANDS call.x = x; EACH_WEIGHT(TAKE_PACKED)
#define TAKE_EPILOGUE \
  EACH_WEIGHT(TAKE_BIAS) EACH_OUTPUT(TAKE_OUTPUT) IF(WITH_RESIDUAL)(call.residual = residual;)

// The pairs that one block computes.
struct Tile {
  Weight sides[2];
  int first_pair;
  // Above 1, this is one of so many matrices that lie side by side in each stored row.
  int side_by_side = 1;

  // The row of its weight that holds one side of a pair. It may be past the last.
  DEVICE int row(int pair, int side) const {
    return GATED ? first_pair + pair : 2 * (first_pair + pair) + side;
  }

  // A row that is safe to read. What is computed from a repeated row is never stored.
  DEVICE Offset readable_row(int pair, int side) const {
    return Offset(min(row(pair, side), sides[0].n - 1)) * side_by_side;
  }

  // MLX hands over dense views at any offset.
  DEVICE bool aligned() const {
    bool all = true;
#pragma unroll
    for (const Weight& side : sides) {
      all = all && is_aligned(side.values) && is_aligned(side.scales) && is_aligned(side.biases);
    }
    return all;
  }
};

// Tile `index`, counting tiles of `pairs` through one weight after another.
DEVICE Tile find_tile(const Call& call, int index, int pairs) {
  if constexpr (GATED) return {{call.weights[0], call.weights[1]}, index * pairs};
  Weight weight = call.weights[0];
#pragma unroll
  for (int next = 1; next <= SECOND_WEIGHT + THIRD_WEIGHT + FOURTH_WEIGHT; ++next) {
    const int tiles = cdiv(weight.n, 2 * pairs);
    if (index < tiles) break;
    index -= tiles;
    weight = call.weights[next];
  }
  return {{weight, weight}, index * pairs};
}
