// Vectors, as structs: OpenCL's own have no constructors and convert between types silently.
namespace metal {

template <typename T, int N>
struct vec;

template <typename T, int N>
struct sim_lanes {
  static_assert(N == 8, "a Metal vector has 2, 3, 4 or 8 elements");
  T sim_items[N];
};
template <typename T>
struct sim_lanes<T, 2> {
  T x, y;
};
template <typename T>
struct sim_lanes<T, 3> {
  T x, y, z;
};
template <typename T>
struct sim_lanes<T, 4> {
  T x, y, z, w;
};

template <typename T>
constexpr constant int sim_width = 1;
template <typename T, int N>
constexpr constant int sim_width<vec<T, N>> = N;

// Whether a U can supply elements of a vector of T.
template <typename U, typename T>
constexpr constant bool sim_fills = (__is_arithmetic(U) || __is_enum(U)) && is_convertible_v<U, T>;
template <typename T, int N>
constexpr constant bool sim_fills<vec<T, N>, T> = true;

extern "C" void sim_bad_element(long index, int width);

#define SIM_EACH for (int i = 0; i < N; i++)
#define SIM_AT(v) ((T*)&(v))[i]

#define SIM_ARITHMETIC(op)                             \
  friend SIM_UNCHECKED vec operator op(vec a, vec b) { \
    SIM_EACH SIM_AT(a) = T(SIM_AT(a) op SIM_AT(b));    \
    return a;                                          \
  }                                                    \
  void operator op##=(vec b) { *this = *this op b; }

#define SIM_COMPARISON(op)                                      \
  friend SIM_UNCHECKED vec<bool, N> operator op(vec a, vec b) { \
    vec<bool, N> result;                                        \
    SIM_EACH result[i] = SIM_AT(a) op SIM_AT(b);                \
    return result;                                              \
  }

#define SIM_UNARY(op)                           \
  friend SIM_UNCHECKED vec operator op(vec a) { \
    SIM_EACH SIM_AT(a) = T(op SIM_AT(a));       \
    return a;                                   \
  }

// Swizzles can be read, and not assigned to.
#define SIM_SWIZZLE(name, width, ...)                        \
  vec<T, width> sim_##name() const { return {__VA_ARGS__}; } \
  __declspec(property(get = sim_##name)) vec<T, width> name;

template <typename T, int N>
struct alignas(sizeof(T) * (N == 3 ? 4 : N)) vec : sim_lanes<T, N> {
  vec() = default;
  vec(const vec&) = default;
  vec(const constant vec& other) { __builtin_memcpy(this, &other, sizeof(vec)); }
  vec& operator=(const vec&) = default;
  void operator=(const constant vec& other) { *this = vec(other); }

  template <typename U, enable_if_t<sim_width<U> == 1 && sim_fills<U, T>, int> = 0>
  SIM_UNCHECKED vec(U value) {
    SIM_EACH SIM_AT(*this) = T(value);
  }

  template <typename U, enable_if_t<!is_same_v<U, T>, int> = 0>
  SIM_UNCHECKED explicit vec(vec<U, N> other) {
    SIM_EACH SIM_AT(*this) = T(((U*)&other)[i]);
  }

  template <
      typename... U,
      enable_if_t<(sizeof...(U) > 1) && (sim_fills<U, T> && ...), int> = 0,
      enable_if_t<(sim_width<U> + ... + 0) == N, int> = 0>
  SIM_UNCHECKED vec(U... parts) {
    T* next = (T*)this;
    ((sim_put(next, parts), next += sim_width<U>), ...);
  }

  T& operator[](long i) { return sim_check(i), SIM_AT(*this); }
  T operator[](long i) const { return sim_check(i), SIM_AT(*this); }
  T operator[](long i) const constant { return sim_check(i), ((constant T*)this)[i]; }

  SIM_ARITHMETIC(+) SIM_ARITHMETIC(-) SIM_ARITHMETIC(*) SIM_ARITHMETIC(/) SIM_ARITHMETIC(%)
  SIM_ARITHMETIC(&) SIM_ARITHMETIC(|) SIM_ARITHMETIC(^) SIM_ARITHMETIC(<<) SIM_ARITHMETIC(>>)
  SIM_COMPARISON(==) SIM_COMPARISON(!=) SIM_COMPARISON(<) SIM_COMPARISON(<=)
  SIM_COMPARISON(>) SIM_COMPARISON(>=)
  SIM_UNARY(-) SIM_UNARY(~)

  SIM_SWIZZLE(xy, 2, this->x, this->y) SIM_SWIZZLE(yx, 2, this->y, this->x)
  SIM_SWIZZLE(zw, 2, this->z, this->w) SIM_SWIZZLE(xz, 2, this->x, this->z)
  SIM_SWIZZLE(yw, 2, this->y, this->w) SIM_SWIZZLE(xyz, 3, this->x, this->y, this->z)

 private:
  static void sim_check(long i) {
    if (i < 0 || i >= N) sim_bad_element(i, N);
  }
  template <typename U>
  static SIM_UNCHECKED void sim_put(T* next, U value) {
    *next = T(value);
  }
  template <int M>
  static SIM_UNCHECKED void sim_put(T* next, vec<T, M> part) {
    __builtin_memcpy(next, &part, M * sizeof(T));
  }
};

// The same elements with the alignment of one of them.
template <typename T, int N>
struct packed_vec : sim_lanes<T, N> {
  packed_vec() = default;
  packed_vec(vec<T, N> other) { __builtin_memcpy(this, &other, sizeof(packed_vec)); }
  operator vec<T, N>() const {
    vec<T, N> result;
    __builtin_memcpy(&result, this, sizeof(packed_vec));
    return result;
  }
  T& operator[](long i) { return SIM_AT(*this); }
  T operator[](long i) const { return SIM_AT(*this); }
};

} // namespace metal

#define SIM_VECTOR(T, N)            \
  typedef metal::vec<T, N> T##N;    \
  typedef metal::packed_vec<T, N> packed_##T##N;
#define SIM_VECTORS(T) SIM_VECTOR(T, 2) SIM_VECTOR(T, 3) SIM_VECTOR(T, 4)
SIM_VECTORS(bool) SIM_VECTORS(char) SIM_VECTORS(uchar) SIM_VECTORS(short) SIM_VECTORS(ushort)
SIM_VECTORS(int) SIM_VECTORS(uint) SIM_VECTORS(long) SIM_VECTORS(ulong)
SIM_VECTORS(half) SIM_VECTORS(bfloat) SIM_VECTORS(float)

template <typename To, typename From>
SIM_UNCHECKED To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  static_assert(__is_scalar(To) || metal::sim_width<To> > 1, "as_type gives a scalar or vector");
  static_assert(__is_scalar(From) || metal::sim_width<From> > 1, "as_type needs scalar or vector");
  metal::remove_cv_t<To> result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}
