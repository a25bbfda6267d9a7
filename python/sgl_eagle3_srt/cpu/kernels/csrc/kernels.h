// A kernel is `void name(const Args *)`. Every thread of one OpenMP team calls it, and it ends
// with a barrier. Each field of Args is 8 bytes wide, and declared in signatures.py too.
//
// Activations and the KV cache are `real`: float, or bfloat16 in a library built with -DBFLOAT16.
// Sums are float in both.
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec where(ivec mask, vec yes, vec no) {
  return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
INLINE vec vmax(vec a, vec b) { return where(a > b, a, b); }

typedef uint16_t hvec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#define CEIL(a, b) (((a) + (b) - 1) / (b))

#ifdef BFLOAT16
typedef uint16_t real;
typedef union {
  float value;
  uint32_t bits;
} Float;
#define ROUNDED(bits) (((bits) + 0x7fff + ((bits) >> 16 & 1)) >> 16)  // to the nearest, ties to even
INLINE float widen(real x) { return (Float){.bits = (uint32_t)x << 16}.value; }
INLINE real narrow(float x) { return ROUNDED((Float){x}.bits); }
INLINE vec load(const real *x) { return (vec)(__builtin_convertvector(*(const hvec *)x, uvec) << 16); }
INLINE void store(real *y, vec x) { *(hvec *)y = __builtin_convertvector(ROUNDED((uvec)x), hvec); }
#else
typedef float real;
INLINE float widen(real x) { return x; }
INLINE real narrow(float x) { return x; }
INLINE vec load(const real *x) { return *(const vec *)x; }
INLINE void store(real *y, vec x) { *(vec *)y = x; }
#endif

// The calling thread's working memory, until it asks again.
void *scratch(i64 bytes);

// e^x = 2^n e^r with |r| <= ln(2) / 2, where the Taylor series to r^7 is exact in float32.
INLINE vec vexp(vec x) {
  x = where(x < -87.f, splat(-87.f), where(x > 88.f, splat(88.f), x));
  vec shifted = x * 1.44269504f + 12582912.f;  // adding 1.5 x 2^23 rounds to an integer
  vec n = shifted - 12582912.f;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec sum = r * (1.f / 5040) + 1.f / 720;
  sum = (((((sum * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1.f) * r + 1.f;
  return sum * (vec)(((uvec)shifted + 127) << 23);
}
