// 8x8 simdgroup matrices. Each lane holds two neighbouring elements of one row.
extern "C" {
// The row and first column of this lane's elements, as 8 * row + column.
int sim_matrix_position();
// Waits for the whole simdgroup, which must agree on the address and the stride.
void sim_matrix_access(size_t address, size_t stride);
// Takes this lane's pairs of A, B and C, and leaves its pair of A * B + C in place of C's.
void sim_matrix_multiply(float* pairs);
}

namespace metal {

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "simdgroup matrices are 8x8");
  static_assert(is_floating_point_v<T>, "simdgroup matrices hold float, half or bfloat");

  simdgroup_matrix() = default;
  // A diagonal matrix.
  template <typename U, enable_if_t<is_arithmetic_v<U> && is_convertible_v<U, T>, int> = 0>
  explicit simdgroup_matrix(U value) {
    int row = sim_matrix_position() / 8, column = sim_matrix_position() % 8;
    sim_pair.x = row == column ? T(value) : T(0);
    sim_pair.y = row == column + 1 ? T(value) : T(0);
  }

  // Apple's storage has 64 elements, of which a lane may use two. It is a type of its own here
  // so that, as there, only indexing or a reinterpret_cast gives a two-element vector.
  struct alignas(2 * sizeof(T)) storage_type {
    T x, y;
    T& operator[](long i) { return (*(vec<T, 2>*)this)[i]; }
    T operator[](long i) const { return (*(const vec<T, 2>*)this)[i]; }
  };
  thread storage_type& thread_elements() thread { return sim_pair; }
  const thread storage_type& thread_elements() const thread { return sim_pair; }

  storage_type sim_pair;
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8, 8> simdgroup_bfloat8x8;

template <typename T, int Columns, int Rows = Columns, typename U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  static_assert(is_convertible_v<U, T>, "the value does not convert implicitly to the element");
  simdgroup_matrix<T, Columns, Rows> result;
  result.sim_pair.x = result.sim_pair.y = T(value);
  return result;
}

// Where this lane's first element lies in memory.
template <typename Pointer>
Pointer sim_locate(Pointer base, ulong stride, ulong2 origin, bool transposed) {
  base += origin.y * stride + origin.x;
  sim_matrix_access(size_t(base), stride);
  int row = sim_matrix_position() / 8, column = sim_matrix_position() % 8;
  return base + (transposed ? column * stride + row : row * stride + column);
}

#define SIM_MATRIX_ACCESS(space)                                                           \
  template <typename T>                                                                    \
  void simdgroup_load(                                                                     \
      thread simdgroup_matrix<T, 8, 8>& matrix, const space T* source, ulong stride = 8,   \
      ulong2 origin = 0, bool transposed = false) {                                        \
    source = sim_locate(source, stride, origin, transposed);                               \
    matrix.sim_pair.x = source[0];                                                         \
    matrix.sim_pair.y = source[transposed ? stride : 1];                                   \
  }                                                                                        \
  template <typename T>                                                                    \
  void simdgroup_store(                                                                    \
      simdgroup_matrix<T, 8, 8> matrix, space T* target, ulong stride = 8,                 \
      ulong2 origin = 0, bool transposed = false) {                                        \
    target = sim_locate(target, stride, origin, transposed);                               \
    target[0] = matrix.sim_pair.x;                                                         \
    target[transposed ? stride : 1] = matrix.sim_pair.y;                                   \
  }
SIM_MATRIX_ACCESS(device)
SIM_MATRIX_ACCESS(threadgroup)

template <typename D, typename A, typename B, typename C>
SIM_UNCHECKED void simdgroup_multiply_accumulate(
    thread simdgroup_matrix<D, 8, 8>& d,
    simdgroup_matrix<A, 8, 8> a,
    simdgroup_matrix<B, 8, 8> b,
    simdgroup_matrix<C, 8, 8> c) {
  float pairs[6] = {
      float(a.sim_pair.x), float(a.sim_pair.y), float(b.sim_pair.x),
      float(b.sim_pair.y), float(c.sim_pair.x), float(c.sim_pair.y)};
  sim_matrix_multiply(pairs);
  d.sim_pair.x = D(pairs[4]);
  d.sim_pair.y = D(pairs[5]);
}

template <typename D, typename A, typename B>
void simdgroup_multiply(
    thread simdgroup_matrix<D, 8, 8>& d, simdgroup_matrix<A, 8, 8> a, simdgroup_matrix<B, 8, 8> b) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8, 8>(0));
}

} // namespace metal
