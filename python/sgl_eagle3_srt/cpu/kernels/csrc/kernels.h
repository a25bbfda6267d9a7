// A kernel is `void name(const Args *)`. Every thread of one OpenMP team calls it, and it ends
// with a barrier. Each field of Args is 8 bytes wide, and declared in signatures.py too.
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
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
