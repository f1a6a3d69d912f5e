// Metal's keywords and scalar types.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define __METAL__ 1
// The oldest version that MLX compiles for.
#define __METAL_VERSION__ 310
#define __HAVE_BFLOAT__ 1

#define device __global
#define threadgroup __local
#define constant __constant
#define thread __private

// Keywords of OpenCL that are plain names in Metal, and the reverse.
#define global sim_global
#define local sim_local
#define generic sim_generic
#define pipe sim_pipe
#define read_only sim_read_only
#define write_only sim_write_only
#define read_write sim_read_write
#define vertex __kernel
#define fragment __kernel

#define METAL_FUNC inline
// For functions that touch only their own arguments: checking those would only cost time.
#define SIM_UNCHECKED __attribute__((no_sanitize("thread", "alignment"))) inline

typedef __bf16 bfloat;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t;
typedef ulong size_t;
typedef long ptrdiff_t;
typedef ulong uintptr_t;
typedef long intptr_t;

#define SIM_RESERVE(T)                         \
  typedef struct sim_reserved_name_##T##8 T##8; \
  typedef struct sim_reserved_name_##T##16 T##16;
SIM_RESERVE(char) SIM_RESERVE(uchar) SIM_RESERVE(short) SIM_RESERVE(ushort)
SIM_RESERVE(int) SIM_RESERVE(uint) SIM_RESERVE(long) SIM_RESERVE(ulong)
SIM_RESERVE(half) SIM_RESERVE(bfloat) SIM_RESERVE(float)

// Apple's library takes these names, so a global of ours that reused one would be ambiguous.
namespace metal {
struct access;
struct address;
struct array_ref;
struct atomic;
struct component;
struct coord;
struct filter;
struct matrix;
struct sampler;
struct simd_vote;
} // namespace metal

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define MAXFLOAT __FLT_MAX__
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define INT_MAX __INT_MAX__
#define M_PI_F 3.14159265358979323846f
#define M_LN2_F 0.69314718055994530942f
#define M_LOG2E_F 1.44269504088896340736f
#define M_SQRT2_F 1.41421356237309504880f
#define M_SQRT1_2_F 0.70710678118654752440f
#define M_2_SQRTPI_F 1.12837916709551257390f

// Each threadgroup variable's declaration is rewritten to call this.
extern "C" threadgroup void* sim_threadgroup_memory(
    const constant char* name, size_t size, size_t align);
