// Type traits, numeric limits and small containers.
namespace metal {

template <typename T, T v>
struct integral_constant {
  static constexpr constant T value = v;
};
template <bool v>
using bool_constant = integral_constant<bool, v>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool condition, typename T = void>
using enable_if_t = typename enable_if<condition, T>::type;

template <bool, typename T, typename F>
struct conditional {
  using type = F;
};
template <typename T, typename F>
struct conditional<true, T, F> {
  using type = T;
};
template <bool condition, typename T, typename F>
using conditional_t = typename conditional<condition, T, F>::type;

// OpenCL puts an address space on every variable's type, and Metal does not, so it goes too.
template <typename T>
struct remove_cv {
  using type = __typeof_unqual__(T);
};
#define SIM_REMOVE_SPACE(space) \
  template <typename T>         \
  struct remove_cv<space T> : remove_cv<T> {};
SIM_REMOVE_SPACE(thread) SIM_REMOVE_SPACE(device) SIM_REMOVE_SPACE(threadgroup)
SIM_REMOVE_SPACE(constant) SIM_REMOVE_SPACE(__generic)
template <typename T>
using remove_cv_t = typename remove_cv<T>::type;

#define SIM_TRAIT(name, test)           \
  template <typename T>                 \
  struct name : bool_constant<test> {}; \
  template <typename T>                 \
  constexpr constant bool name##_v = test;
SIM_TRAIT(is_integral, __is_integral(T))
SIM_TRAIT(is_floating_point, __is_floating_point(T))
SIM_TRAIT(is_arithmetic, __is_arithmetic(T))
SIM_TRAIT(is_signed, __is_signed(T))
SIM_TRAIT(is_unsigned, __is_unsigned(T))

template <typename T, typename U>
struct is_same : bool_constant<__is_same(T, U)> {};
template <typename T, typename U>
constexpr constant bool is_same_v = __is_same(T, U);

// Metal converts nothing implicitly from float or half to bfloat, nor from bfloat to half.
template <typename From, typename To>
constexpr constant bool is_convertible_v = __is_convertible(From, To) &&
    !(__is_same(To, bfloat) && (__is_same(From, float) || __is_same(From, half))) &&
    !(__is_same(To, half) && __is_same(From, bfloat));

template <typename T>
struct numeric_limits {
  static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + __is_signed(T))); }
  static constexpr T min() { return __is_signed(T) ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
};
#define SIM_FLOAT_LIMITS(T, largest, smallest, step)     \
  template <>                                            \
  struct numeric_limits<T> {                             \
    static constexpr T max() { return T(largest); }      \
    static constexpr T min() { return T(smallest); }     \
    static constexpr T lowest() { return T(-largest); }  \
    static constexpr T epsilon() { return T(step); }     \
    static constexpr T infinity() { return T(INFINITY); } \
    static constexpr T quiet_NaN() { return T(NAN); }    \
  };
SIM_FLOAT_LIMITS(float, FLT_MAX, FLT_MIN, FLT_EPSILON)
SIM_FLOAT_LIMITS(half, 65504.0f, 0x1p-14f, 0x1p-10f)
SIM_FLOAT_LIMITS(bfloat, 0x1.fep127f, FLT_MIN, 0x1p-7f)

template <typename T, size_t N>
struct array {
  T sim_items[N];
  constexpr thread T& operator[](size_t i) thread { return sim_items[i]; }
  constexpr T operator[](size_t i) const { return sim_items[i]; }
  constexpr size_t size() const { return N; }
};

template <typename T>
using uniform = T;
template <typename T>
constexpr T make_uniform(T value) {
  return value;
}

} // namespace metal
