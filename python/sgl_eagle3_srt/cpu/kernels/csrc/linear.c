// y = x W^T + bias, streaming the weights once for up to MAX_ROWS rows.
//
// W is cut into panels of 2 x LANES outputs, stored input by input. In a bfloat16 panel a 32-bit
// word holds output j in its low half and j + LANES in its high half, so a shift and a mask widen
// both exactly. A row's sums run in the same order whatever its batch, so its result is too.
#include "kernels.h"

#define PANEL (2 * LANES)
#define MAX_ROWS (LANES == 16 ? 8 : 6)  // what the registers hold
#define BLOCK_BYTES (256 << 10)         // of x, kept in L2 while the panels pass
#define LINE 64
#define PREFETCH_BYTES 4096
#define INPUTS 4  // in one round of the inner loop

typedef struct {
  const char *panels;
  i64 is_bfloat16;
} Weight;

typedef struct {
  const float *x;
  i64 x_stride, rows, inputs, outputs;
  const Weight *weight;
  const float *bias;
  float *y;
} Linear;

// A panel's tiles share the fetching of what follows, so that memory works while all of them do.
typedef struct {
  const char *next;
  i64 step;  // for each cache line of the panel
} Fetch;

INLINE void add_input(const char *weights, const float *x, i64 stride, vec *low, vec *high,
                      const int rows, const int is_bfloat16) {
  vec w_low, w_high;
  if (is_bfloat16) {
    const uvec pair = *(const uvec *)weights;
    w_low = (vec)(pair << 16), w_high = (vec)(pair & 0xffff0000u);
  } else {
    w_low = ((const vec *)weights)[0], w_high = ((const vec *)weights)[1];
  }
  UNROLL for (int r = 0; r < rows; r++) {
    const vec value = splat(x[r * stride]);
    low[r] += value * w_low, high[r] += value * w_high;
    __asm__("" : "+v"(low[r]), "+v"(high[r]));  // or the compiler interleaves inputs, and spills
  }
}

INLINE void tile(const Linear *a, const char *panel, Fetch fetch, i64 column, i64 row,
                 const int rows, const int is_bfloat16) {
  const float *x = a->x + row * a->x_stride, *end = x + a->inputs;
  const i64 stride = a->x_stride, input_bytes = PANEL * (is_bfloat16 ? 2 : 4);
  vec low[MAX_ROWS], high[MAX_ROWS];
  UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);

  for (; x + INPUTS <= end; x += INPUTS, panel += INPUTS * input_bytes) {
    UNROLL for (int line = 0; line < INPUTS * input_bytes / LINE; line++)
      __builtin_prefetch(fetch.next, 0, 2), fetch.next += fetch.step;
    UNROLL for (int k = 0; k < INPUTS; k++)
      add_input(panel + k * input_bytes, x + k, stride, low, high, rows, is_bfloat16);
  }
  for (; x < end; x++, panel += input_bytes)
    add_input(panel, x, stride, low, high, rows, is_bfloat16);

  const i64 width = MIN(PANEL, a->outputs - column);
  UNROLL for (int r = 0; r < rows; r++) {
    float *y = a->y + (row + r) * a->outputs + column;
    if (width == PANEL) {
      ((vec *)y)[0] = low[r], ((vec *)y)[1] = high[r];
    } else {
      vec sums[2] = {low[r], high[r]};
      memcpy(y, sums, width * sizeof(float));
    }
    if (a->bias)
      for (i64 j = 0; j < width; j++) y[j] += a->bias[column + j];
  }
}

// Constant arguments let the compiler keep every sum in a register.
#define TILE_OF(n)                                                        \
  case n:                                                                 \
    if (a->weight->is_bfloat16) tile(a, panel, fetch, column, row, n, 1); \
    else tile(a, panel, fetch, column, row, n, 0);                        \
    break;

static void any_tile(const Linear *a, const char *panel, Fetch fetch, i64 column, i64 row,
                     i64 rows) {
  switch (rows) {
    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
#if MAX_ROWS == 8
    TILE_OF(7) TILE_OF(8)
#endif
  }
}

void linear(const Linear *a) {
  const i64 panels = (a->outputs + PANEL - 1) / PANEL;
  const i64 panel_bytes = a->inputs * PANEL * (a->weight->is_bfloat16 ? 2 : 4);
  const i64 block = MAX(4, BLOCK_BYTES / (a->inputs * 4 * MAX_ROWS)) * MAX_ROWS;
  for (i64 first = 0; first < a->rows; first += block) {
    const i64 rows = MIN(block, a->rows - first), tiles = (rows + MAX_ROWS - 1) / MAX_ROWS;
    const i64 share = panel_bytes / tiles, step = (LINE + tiles - 1) / tiles;
#pragma omp for schedule(static) nowait
    for (i64 p = 0; p < panels; p++)
      for (i64 t = 0; t < tiles; t++) {
        const i64 start = rows * t / tiles, stop = rows * (t + 1) / tiles;
        const char *panel = a->weight->panels + p * panel_bytes;
        const Fetch fetch = {panel + PREFETCH_BYTES + share * (tiles - 1 + t), step};
        any_tile(a, panel, fetch, p * PANEL, first + start, stop - start);
      }
  }
#pragma omp barrier
}
