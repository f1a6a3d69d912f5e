// Math on the host's libm. The fast and precise forms give the same, precise, results.
// As in Metal there is no bfloat form: MLX's preamble adds those on top of the __metal_ builtins.
#define __METAL_MAYBE_FAST_MATH__ 0
#define __METAL_FAST_MATH__ 1
#define __METAL_PRECISE_MATH__ 0

#define SIM_ONE_ARGUMENT(F)                                                                \
  F(acos) F(acosh) F(asin) F(asinh) F(atan) F(atanh) F(ceil) F(cos) F(cosh) F(exp) F(exp10) \
  F(exp2) F(fabs) F(floor) F(log) F(log10) F(log2) F(rint) F(round) F(sin) F(sinh) F(sqrt)  \
  F(tan) F(tanh) F(trunc)
#define SIM_TWO_ARGUMENTS(F) F(atan2) F(fmax) F(fmin) F(fmod) F(pow)

#define SIM_BUILTIN_1(name) \
  inline float __metal_##name(float x, int) { return __builtin_##name##f(x); }
#define SIM_BUILTIN_2(name) \
  inline float __metal_##name(float x, float y, int) { return __builtin_##name##f(x, y); }
SIM_ONE_ARGUMENT(SIM_BUILTIN_1)
SIM_TWO_ARGUMENTS(SIM_BUILTIN_2)
inline float __metal_rsqrt(float x, int) { return 1.0f / __builtin_sqrtf(x); }
inline float __metal_divide(float x, float y, int) { return x / y; }
inline float __metal_ldexp(float x, int k, int) { return __builtin_ldexpf(x, k); }
inline float __metal_fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

// Named by MLX's preamble and not simulated: a kernel that calls one fails to link.
float __metal_cospi(float, int), __metal_sinpi(float, int), __metal_tanpi(float, int);
float __metal_fract(float, int), __metal_frexp(float, thread int*);
float __metal_nextafter(float, float), __metal_powr(float, float, int);
float __metal_fmax3(float, float, float, int), __metal_fmin3(float, float, float, int);
float __metal_fmedian3(float, float, float, int);

#define SIM_VECTOR_FORM(name, parameters, ...)   \
  template <typename T, int N>                   \
  SIM_UNCHECKED vec<T, N> name parameters {      \
    static_assert(!is_same_v<T, bfloat>, "Metal has no math on bfloat vectors"); \
    SIM_EACH SIM_AT(x) = name(__VA_ARGS__);      \
    return x;                                    \
  }
#define SIM_VECTOR_1(name) SIM_VECTOR_FORM(name, (vec<T, N> x), SIM_AT(x))
#define SIM_VECTOR_2(name) \
  SIM_VECTOR_FORM(name, (vec<T, N> x, remove_cv_t<vec<T, N>> y), SIM_AT(x), SIM_AT(y))
#define SIM_VECTOR_3(name)                                                         \
  SIM_VECTOR_FORM(                                                                 \
      name, (vec<T, N> x, remove_cv_t<vec<T, N>> y, remove_cv_t<vec<T, N>> z),     \
      SIM_AT(x), SIM_AT(y), SIM_AT(z))

#define SIM_FUNCTION_1(name, builtin)                           \
  inline float name(float x) { return __metal_##builtin(x, 0); } \
  inline half name(half x) { return half(name(float(x))); }     \
  SIM_VECTOR_1(name)
#define SIM_FUNCTION_2(name, builtin)                                         \
  inline float name(float x, float y) { return __metal_##builtin(x, y, 0); }  \
  inline half name(half x, half y) { return half(name(float(x), float(y))); } \
  SIM_VECTOR_2(name)
#define SIM_SAME_NAME_1(name) SIM_FUNCTION_1(name, name)
#define SIM_SAME_NAME_2(name) SIM_FUNCTION_2(name, name)

#define SIM_FLOAT_MATH                                                                      \
  SIM_ONE_ARGUMENT(SIM_SAME_NAME_1) SIM_TWO_ARGUMENTS(SIM_SAME_NAME_2)                      \
  SIM_FUNCTION_1(rsqrt, rsqrt) SIM_FUNCTION_1(abs, fabs) SIM_FUNCTION_2(divide, divide)     \
  SIM_FUNCTION_2(max, fmax) SIM_FUNCTION_2(min, fmin)                                       \
  inline float ldexp(float x, int k) { return __metal_ldexp(x, k, 0); }                     \
  inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }           \
  inline half fma(half x, half y, half z) { return half(sim_fma_to_odd(x, y, z)); }         \
  inline float clamp(float x, float low, float high) { return min(max(x, low), high); }     \
  inline half clamp(half x, half low, half high) { return min(max(x, low), high); }         \
  SIM_VECTOR_3(fma) SIM_VECTOR_3(clamp)

// Rounds to odd, so that rounding again to half gives the result of a single rounding.
extern "C" float sim_fma_to_odd(float x, float y, float z);

namespace metal {

#define SIM_INTEGER_MATH(T)                                           \
  constexpr T min(T x, T y) { return y < x ? y : x; }                 \
  constexpr T max(T x, T y) { return x < y ? y : x; }                 \
  constexpr T abs(T x) { return x < 0 ? T(-x) : x; }                  \
  constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); } \
  constexpr T select(T no, T yes, bool test) { return test ? yes : no; }
SIM_INTEGER_MATH(char) SIM_INTEGER_MATH(uchar) SIM_INTEGER_MATH(short) SIM_INTEGER_MATH(ushort)
SIM_INTEGER_MATH(int) SIM_INTEGER_MATH(uint) SIM_INTEGER_MATH(long) SIM_INTEGER_MATH(ulong)

inline uint popcount(uint x) { return __builtin_popcount(x); }
inline uint clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline uint ctz(uint x) { return x ? __builtin_ctz(x) : 32; }
inline uint extract_bits(uint x, uint offset, uint bits) {
  return uint((x >> offset) & ((1ul << bits) - 1));
}

SIM_FLOAT_MATH
namespace fast {
SIM_FLOAT_MATH
}
namespace precise {
SIM_FLOAT_MATH
}

#define SIM_FLOAT_TESTS(T)                                                  \
  inline bool isnan(T x) { return x != x; }                                 \
  inline bool isinf(T x) { return fabs(float(x)) == INFINITY; }             \
  inline bool isfinite(T x) { return fabs(float(x)) < INFINITY; }           \
  inline bool signbit(T x) { return as_type<int>(float(x)) < 0; }           \
  inline T copysign(T x, T y) { return T(__builtin_copysignf(x, y)); }      \
  inline T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : isnan(x) ? T(0) : x; } \
  inline T select(T no, T yes, bool test) { return test ? yes : no; }
SIM_FLOAT_TESTS(float) SIM_FLOAT_TESTS(half)

template <typename T, int N>
SIM_UNCHECKED vec<T, N> select(vec<T, N> no, vec<T, N> yes, vec<bool, N> test) {
  SIM_EACH if (test[i]) SIM_AT(no) = SIM_AT(yes);
  return no;
}

template <typename T, int N>
SIM_UNCHECKED enable_if_t<is_same_v<T, float> || is_same_v<T, half>, T> dot(
    vec<T, N> x, vec<T, N> y) {
  T total = 0;
  SIM_EACH total += SIM_AT(x) * SIM_AT(y);
  return total;
}

template <int N>
bool any(vec<bool, N> tests) {
  SIM_EACH if (tests[i]) return true;
  return false;
}

template <int N>
bool all(vec<bool, N> tests) {
  return !any(tests == false);
}

} // namespace metal
