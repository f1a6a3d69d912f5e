// Conversions that x86 has no instruction for.
#include <math.h>

#include "runtime.h"

typedef union {
  float value;
  uint32_t bits;
} Word;

static uint32_t bits_of(float value) { return (Word){.value = value}.bits; }
static float float_of(uint32_t bits) { return (Word){.bits = bits}.value; }

// Sets the last bit of an inexact result, so that a later rounding to fewer bits is correct.
static float round_to_odd(double exact) {
  float nearest = exact;
  uint32_t bits = bits_of(nearest);
  if (!isfinite(nearest) || nearest == exact || bits & 1) return nearest;
  return float_of(fabs(exact) > fabs(nearest) ? bits + 1 : bits - 1);
}

EXPORT float sim_fma_to_odd(float x, float y, float z) { return round_to_odd((double)x * y + z); }

// The compiler calls this to round to bfloat, and takes the low 16 bits of the result.
EXPORT float __truncsfbf2(float value) {
  uint32_t bits = bits_of(value);
  bits = isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return float_of(bits >> 16);
}
