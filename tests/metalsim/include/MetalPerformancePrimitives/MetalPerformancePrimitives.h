// A stand-in for the part of Metal 4's tensor operations that MLX's NAX kernels use: one
// simdgroup's 16x32x16 product of cooperative tensors. Anything else fails to compile.
#ifndef SIM_TENSOR_OPERATIONS
#define SIM_TENSOR_OPERATIONS
#include <metal_stdlib>

// A test may define this, to stand for a chip whose lanes hold other elements.
#ifndef SIM_TENSOR_POSITION
// 16 * row + column of a lane's element of a 16x16 fragment, as MLX's nax.h assumes it.
#define SIM_TENSOR_POSITION(lane, i) \
  (16 * (lane / 16 * 4 + lane / 2 % 4 + i / 4 * 8) + lane / 8 % 2 * 8 + lane % 2 * 4 + i % 4)
#endif

extern "C" void sim_tensor_multiply(thread SimTensorProduct* product);

namespace metal {

struct execution_simdgroup {};

template <typename T>
struct sim_remove_addrspace {
  using type = T;
};
template <typename T>
struct sim_remove_addrspace<thread T> {
  using type = T;
};
template <typename T>
using remove_addrspace_t = typename sim_remove_addrspace<T>::type;

} // namespace metal

namespace mpp::tensor_ops {

// Apple's descriptor is a struct, which C++17 refuses as a template argument. Here the struct only
// holds the modes, and a function of the same name packs its arguments into an integer.
struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
};

enum { SIM_SHAPE = 1, SIM_LEFT_T = 2, SIM_RIGHT_T = 4, SIM_RELAXED = 8, SIM_ACCUMULATE = 16 };

constexpr int matmul2d_descriptor(
    int m,
    int n,
    int k,
    bool transpose_left = false,
    bool transpose_right = false,
    bool relaxed_precision = false,
    matmul2d_descriptor::mode mode = matmul2d_descriptor::mode::multiply) {
  return SIM_SHAPE * (m == 16 && n == 32 && k == 16) + SIM_LEFT_T * transpose_left +
      SIM_RIGHT_T * transpose_right + SIM_RELAXED * relaxed_precision +
      SIM_ACCUMULATE * (mode == matmul2d_descriptor::mode::multiply_accumulate);
}

// `Role` keeps apart tensors of one size that cannot stand in for each other.
template <typename T, int COUNT, typename Role>
struct sim_tensor {
  T sim_items[COUNT];
  thread T& operator[](int i) thread { return sim_items[i]; }
};

template <int SIDE, typename A, typename B, typename C>
struct sim_input {};
template <typename Left, typename Right>
struct sim_destination {};

template <int DESCRIPTOR, typename Scope>
struct matmul2d {
  static_assert(DESCRIPTOR & SIM_SHAPE, "only a 16x32x16 matmul2d is simulated");
  static_assert(DESCRIPTOR & SIM_RELAXED, "the lane layout is known for relaxed precision only");
  static_assert(DESCRIPTOR & SIM_ACCUMULATE, "only multiply_accumulate is simulated");
  static_assert(metal::is_same_v<Scope, metal::execution_simdgroup>, "the scope is a simdgroup");

  template <typename A, typename B, typename C>
  using Left = sim_tensor<A, 8, sim_input<0, A, B, C>>;
  template <typename A, typename B, typename C>
  using Right = sim_tensor<B, 16, sim_input<1, A, B, C>>;

  template <typename A, typename B, typename C>
  Left<A, B, C> get_left_input_cooperative_tensor() const {
    Left<A, B, C> unset;
    return unset;
  }

  template <typename A, typename B, typename C>
  Right<A, B, C> get_right_input_cooperative_tensor() const {
    Right<A, B, C> unset;
    return unset;
  }

  template <typename L, typename R, typename C>
  sim_tensor<C, 16, sim_destination<L, R>> get_destination_cooperative_tensor() const {
    static_assert(
        __is_same(L, metal::remove_addrspace_t<L>) && __is_same(R, metal::remove_addrspace_t<R>),
        "macOS 27 refuses an operand's type that carries its address space");
    sim_tensor<C, 16, sim_destination<L, R>> unset;
    return unset;
  }

  template <typename A, typename B, typename C>
  SIM_UNCHECKED void run(
      thread Left<A, B, C>& left,
      thread Right<A, B, C>& right,
      thread sim_tensor<C, 16, sim_destination<Left<A, B, C>, Right<A, B, C>>>& sums) const {
    static_assert(metal::is_floating_point_v<A> && metal::is_same_v<A, B>, "one floating type");
    static_assert(metal::is_same_v<C, float>, "only float sums are simulated");
    SimTensorProduct product;
    product.transpose_left = DESCRIPTOR & SIM_LEFT_T;
    product.transpose_right = DESCRIPTOR & SIM_RIGHT_T;
    const int lane = sim_lane();
    for (int i = 0; i < 8; i++) {
      product.positions[i] = SIM_TENSOR_POSITION(lane, i);
      product.left[i] = float(left.sim_items[i]);
    }
    for (int i = 0; i < 16; i++) {
      product.right[i] = float(right.sim_items[i]);
      product.sums[i] = sums.sim_items[i];
    }
    sim_tensor_multiply(&product);
    for (int i = 0; i < 16; i++) sums.sim_items[i] = product.sums[i];
  }
};

} // namespace mpp::tensor_ops

#endif
