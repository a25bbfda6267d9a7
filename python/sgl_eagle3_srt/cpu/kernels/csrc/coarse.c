// The linear layer on an 8-bit copy of the weights: half the bytes, and twice the products a cycle.
//
// The copy has the panels of linear.h, in which 16 bits hold two consecutive inputs of one output.
// Each row of x is scaled to 16-bit integers, so all sums are exact.
#include <immintrin.h>

#include "linear.h"

#define MAX_ROWS (LANES == 16 ? 8 : 4)  // what the registers hold
#define BLOCK_ROWS 64                   // of x, kept in L2 while the panels pass
#define TIE 1e-3f  // of the best logit. Scaling and capping must not round another up to it.

#if LANES == 16
#define VECTOR(operation) _mm512_##operation
typedef __m512i Pairs;
typedef __m256i_u BytePairs;
#else
#define VECTOR(operation) _mm256_##operation
typedef __m256i Pairs;
typedef __m128i_u BytePairs;
#endif

#ifdef __AVX512VNNI__
#define ADD_PRODUCTS(sums, x, w) __asm__("vpdpwssd %1, %2, %0" : "+v"(sums) : "v"(x), "v"(w))
#else
#define ADD_PRODUCTS(sums, x, w) sums += (ivec)VECTOR(madd_epi16)(x, w)
#endif

typedef struct {
  const char *panels;
  const float *scales;  // of each output
  const float *errors;  // each output's largest, for an x of length 1
  i64 x_limit;          // no sum overflows while x stays within it
} CoarseWeight;

typedef struct {
  Linear exact;
  const CoarseWeight *coarse;
  const i64 *is_screening;  // read at each replay. Without it, the coarse result is the result.
} CoarseLinear;

typedef struct {
  float scale, length;
} Row;

static Row to_integers(const CoarseLinear *a, i64 row, int16_t *to) {
  const i64 inputs = a->exact.inputs;
  const real *x = a->exact.x + row * a->exact.x_stride;
  float largest = 1e-30f, squares = 0;
#pragma omp simd reduction(max : largest) reduction(+ : squares)
  for (i64 j = 0; j < inputs; j++)
    largest = MAX(largest, fabsf(widen(x[j]))), squares += widen(x[j]) * widen(x[j]);
  const float gain = a->coarse->x_limit / largest;
  for (i64 j = 0; j < inputs; j++) to[j] = (int32_t)(widen(x[j]) * gain + copysignf(.5f, widen(x[j])));
  for (i64 j = inputs; j < padded_inputs(&a->exact); j++) to[j] = 0;
  return (Row){1 / gain, sqrtf(squares + 1e-30f)};  // tiny squares underflow
}

INLINE void multiply(const int16_t *x, i64 width, const BytePairs *panel, const char *ahead,
                     i64 step, ivec (*sums)[2], const int rows) {
  ivec low[MAX_ROWS], high[MAX_ROWS];
  UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = (ivec){0};
  for (const int16_t *end = x + width; x < end; x += 2, panel += 2, ahead += step) {
    __builtin_prefetch(ahead, 0, 2);
    const Pairs w_low = VECTOR(cvtepi8_epi16)(panel[0]), w_high = VECTOR(cvtepi8_epi16)(panel[1]);
    UNROLL for (int r = 0; r < rows; r++) {
      int32_t both;
      memcpy(&both, x + r * width, sizeof both);
      const Pairs pairs = VECTOR(set1_epi32)(both);
      ADD_PRODUCTS(low[r], pairs, w_low);
      ADD_PRODUCTS(high[r], pairs, w_high);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
}

// Constant arguments let the compiler keep every sum in a register.
#define TILE_OF(n) \
  case n: return multiply(x, width, (const BytePairs *)panel, ahead, step, sums, n);

static void multiply_any(const int16_t *x, i64 width, const char *panel, const char *ahead,
                         i64 step, ivec (*sums)[2], i64 rows) {
  switch (rows) {
    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4)
#if MAX_ROWS == 8
    TILE_OF(5) TILE_OF(6) TILE_OF(7) TILE_OF(8)
#endif
  }
}

// A screen writes upper bounds.
INLINE vec estimate(const CoarseLinear *a, Row row, i64 column, ivec sums) {
  const vec scales = *(const vec *)(a->coarse->scales + column) * row.scale;
  const vec errors = *(const vec *)(a->coarse->errors + column) * row.length;
  return __builtin_convertvector(sums, vec) * scales + (a->is_screening ? errors : splat(0));
}

static void write_estimates(const CoarseLinear *a) {
  const i64 width = padded_inputs(&a->exact), panel_bytes = width * PANEL;
  int16_t *x = scratch(BLOCK_ROWS * width * sizeof *x);
  for (i64 first = 0; first < a->exact.rows; first += BLOCK_ROWS) {
    const i64 count = MIN(BLOCK_ROWS, a->exact.rows - first), tiles = CEIL(count, MAX_ROWS);
    const i64 share = panel_bytes / tiles, step = CEIL(2 * PANEL, tiles);
    Row rows[BLOCK_ROWS];
    for (i64 r = 0; r < count; r++) rows[r] = to_integers(a, first + r, x + r * width);
#pragma omp for schedule(static) nowait
    for (i64 column = 0; column < a->exact.outputs; column += PANEL)
      for (i64 t = 0; t < tiles; t++) {
        const i64 start = count * t / tiles, stop = count * (t + 1) / tiles;
        const char *panel = a->coarse->panels + column * width;
        const char *ahead = panel + PREFETCH_BYTES + share * (tiles - 1 + t);
        ivec sums[MAX_ROWS][2];
        multiply_any(x + start * width, width, panel, ahead, step, sums, stop - start);
        for (i64 r = start; r < stop; r++)
          write_sums(&a->exact, first + r, column, estimate(a, rows[r], column, sums[r - start][0]),
                     estimate(a, rows[r], column + LANES, sums[r - start][1]));
      }
  }
#pragma omp barrier
}

// The largest in a panel, or NaN if it has one.
INLINE float top_of(const float *logits, i64 column, i64 outputs) {
  const i64 end = MIN(column + PANEL, outputs);
  float top = -INFINITY, nan = 0;
#pragma omp simd reduction(max : top) reduction(+ : nan)
  for (i64 j = column; j < end; j++) top = MAX(top, logits[j]), nan += logits[j] * 0;
  return top + nan;
}

// Makes every logit exact that could be the row's largest. The others keep their upper bounds.
static void settle_the_largest(const Linear *a, i64 row) {
  const float *logits = a->unrounded_y + row * a->outputs;
  const i64 panels = CEIL(a->outputs, PANEL);
  float tops[panels];
  i64 likeliest = 0;
  for (i64 p = 0; p < panels; p++) {
    tops[p] = top_of(logits, p * PANEL, a->outputs);
    if (tops[p] > tops[likeliest]) likeliest = p;
  }
  linear_panel(a, row, likeliest);
  const float best = top_of(logits, likeliest * PANEL, a->outputs);
  for (i64 p = 0; p < panels; p++)
    if (p != likeliest && !(tops[p] < best - TIE * fabsf(best))) linear_panel(a, row, p);
}

void coarse_linear(const CoarseLinear *a) {
  if (a->is_screening && !*a->is_screening) return linear(&a->exact);
  write_estimates(a);
  if (!a->is_screening) return;
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->exact.rows; row++) settle_the_largest(&a->exact, row);
}
