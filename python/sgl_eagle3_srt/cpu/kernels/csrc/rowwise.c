// The small operators, each one pass over its rows.
#include "kernels.h"

typedef struct {
  const real *x, *residual, *weight;
  real *y, *sum;  // sum = x + residual, if there is a residual
  i64 rows, width;
  double eps;
} RmsNorm;

void rms_norm(const RmsNorm *a) {
  const i64 width = a->width;
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->rows; row++) {
    const real *x = a->x + row * width, *weight = a->weight;
    if (a->residual) {
      real *sum = a->sum + row * width;
      const real *residual = a->residual + row * width;
#pragma omp simd
      for (i64 j = 0; j < width; j++) sum[j] = narrow(widen(x[j]) + widen(residual[j]));
      x = sum;
    }
    real *y = a->y + row * width;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 j = 0; j < width; j++) squares += widen(x[j]) * widen(x[j]);
    const float scale = 1 / sqrtf(squares / width + (float)a->eps);
#pragma omp simd
    for (i64 j = 0; j < width; j++) y[j] = narrow(widen(x[j]) * scale * widen(weight[j]));
  }
}

typedef struct {
  const real *gate_up;
  real *y;
  i64 rows, width;
} SiluAndMul;

void silu_and_mul(const SiluAndMul *a) {
  const i64 width = a->width;
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->rows; row++) {
    const real *gate = a->gate_up + row * 2 * width, *up = gate + width;
    real *y = a->y + row * width;
    i64 j = 0;
    for (; j + LANES <= width; j += LANES) {
      vec g = load(gate + j);
      store(y + j, g / (1 + vexp(-g)) * load(up + j));
    }
    for (; j < width; j++)
      y[j] = narrow(widen(gate[j]) / (1 + expf(-widen(gate[j]))) * widen(up[j]));
  }
}

typedef struct {
  real *q, *k;
  i64 q_stride, k_stride, q_width, k_width, rows, head_dim;
  const i64 *positions;
  const real *cos_sin;  // [table_rows, rotary_dim]
  i64 table_rows, rotary_dim;
} Rotate;

INLINE void rotate_heads(const Rotate *a, real *x, i64 width, const real *cos_sin) {
  const i64 half = a->rotary_dim / 2;
  for (real *head = x; head < x + width; head += a->head_dim)
#pragma omp simd
    for (i64 j = 0; j < half; j++) {
      const float first = widen(head[j]), second = widen(head[half + j]);
      const float cos = widen(cos_sin[j]), sin = widen(cos_sin[half + j]);
      head[j] = narrow(first * cos - second * sin);
      head[half + j] = narrow(second * cos + first * sin);
    }
}

void rotate(const Rotate *a) {
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->rows; row++) {
    // Drafts may look past the context's end. They are dropped, but must stay in the table.
    const i64 position = MIN(MAX(a->positions[row], 0), a->table_rows - 1);
    const real *cos_sin = a->cos_sin + position * a->rotary_dim;
    rotate_heads(a, a->q + row * a->q_stride, a->q_width, cos_sin);
    rotate_heads(a, a->k + row * a->k_stride, a->k_width, cos_sin);
  }
}

typedef struct {
  char *const *buffers;
  const i64 *row_bytes;
  i64 buffer_count;
  const i64 *to, *from;
  i64 moves;
} MoveRows;

// In order: an accepted path only moves towards the front, past rows that it has already read.
void move_rows(const MoveRows *a) {
#pragma omp for schedule(static)
  for (i64 b = 0; b < a->buffer_count; b++)
    for (i64 m = 0, size = a->row_bytes[b]; m < a->moves; m++)
      if (a->to[m] != a->from[m])
        memcpy(a->buffers[b] + a->to[m] * size, a->buffers[b] + a->from[m] * size, size);
}
