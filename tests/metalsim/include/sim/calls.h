// What the stand-in headers and the runtime share.
enum { SIM_LANES = 32 };
enum SimFence { SIM_FENCE_DEVICE = 1, SIM_FENCE_THREADGROUP = 2 };
enum SimSource { SIM_LANE, SIM_DOWN, SIM_UP, SIM_XOR, SIM_ROTATE_DOWN, SIM_ROTATE_UP };
enum SimOperator { SIM_SUM, SIM_PRODUCT, SIM_MAX, SIM_MIN };
enum SimSpan { SIM_ALL, SIM_INCLUSIVE, SIM_EXCLUSIVE, SIM_QUAD };

// One lane's part in a tensor product. `positions` holds 16 * line + offset for each of its
// elements of a 16x16 fragment. The right operand and the sums are two fragments each.
typedef struct {
  int transpose_left, transpose_right, positions[8];
  float left[8], right[16], sums[16];
} SimTensorProduct;
