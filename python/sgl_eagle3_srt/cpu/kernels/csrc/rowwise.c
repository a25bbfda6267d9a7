// The small operators, each one pass over its rows.
#include "kernels.h"

typedef struct {
  const float *x, *residual, *weight;
  float *y, *sum;  // sum = x + residual, if there is a residual
  i64 rows, width;
  double eps;
} RmsNorm;

void rms_norm(const RmsNorm *a) {
  const i64 width = a->width;
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->rows; row++) {
    const float *x = a->x + row * width, *weight = a->weight;
    if (a->residual) {
      float *sum = a->sum + row * width;
      const float *residual = a->residual + row * width;
#pragma omp simd
      for (i64 j = 0; j < width; j++) sum[j] = x[j] + residual[j];
      x = sum;
    }
    float squares = 0, *y = a->y + row * width;
#pragma omp simd reduction(+ : squares)
    for (i64 j = 0; j < width; j++) squares += x[j] * x[j];
    const float scale = 1 / sqrtf(squares / width + (float)a->eps);
#pragma omp simd
    for (i64 j = 0; j < width; j++) y[j] = x[j] * scale * weight[j];
  }
}

typedef struct {
  const float *gate_up;
  float *y;
  i64 rows, width;
} SiluAndMul;

void silu_and_mul(const SiluAndMul *a) {
  const i64 width = a->width;
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->rows; row++) {
    const float *gate = a->gate_up + row * 2 * width, *up = gate + width;
    float *y = a->y + row * width;
    i64 j = 0;
    for (; j + LANES <= width; j += LANES) {
      vec g = *(const vec *)(gate + j);
      *(vec *)(y + j) = g / (1 + vexp(-g)) * *(const vec *)(up + j);
    }
    for (; j < width; j++) y[j] = gate[j] / (1 + expf(-gate[j])) * up[j];
  }
}

typedef struct {
  float *q, *k;
  i64 q_stride, k_stride, q_width, k_width, rows, head_dim;
  const i64 *positions;
  const float *cos_sin;  // [table_rows, rotary_dim]
  i64 table_rows, rotary_dim;
} Rotate;

INLINE void rotate_heads(const Rotate *a, float *x, i64 width, const float *cos) {
  const i64 half = a->rotary_dim / 2;
  for (float *head = x; head < x + width; head += a->head_dim)
#pragma omp simd
    for (i64 j = 0; j < half; j++) {
      const float first = head[j], second = head[half + j];
      head[j] = first * cos[j] - second * cos[half + j];
      head[half + j] = second * cos[j] + first * cos[half + j];
    }
}

void rotate(const Rotate *a) {
#pragma omp for schedule(static)
  for (i64 row = 0; row < a->rows; row++) {
    // Drafts may look past the context's end. They are dropped, but must stay in the table.
    const i64 position = MIN(MAX(a->positions[row], 0), a->table_rows - 1);
    const float *cos = a->cos_sin + position * a->rotary_dim;
    rotate_heads(a, a->q + row * a->q_stride, a->q_width, cos);
    rotate_heads(a, a->k + row * a->k_stride, a->k_width, cos);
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
