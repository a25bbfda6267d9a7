// y = x W^T + bias, on weights that are streamed once for several rows.
//
// W is cut into panels of 2 x LANES outputs, stored input by input, and padded with zeros to
// whole blocks of inputs. In a bfloat16 panel a 32-bit word holds two consecutive inputs of one
// output. That is what dot products and AMX read, and a shift and a mask widen both exactly.
// A row's sums run in the same order whatever its batch, so its result is the same too.
#pragma once
#include "kernels.h"

#define PANEL (2 * LANES)
#define INPUT_BLOCK 32
#define LINE 64
#define PREFETCH_BYTES 4096

typedef struct {
  const char *panels;
  i64 is_bfloat16;
} Weight;

typedef struct {
  const real *x;
  i64 x_stride, rows, inputs, outputs;
  const Weight *weight;
  const float *bias;
  real *y;
  float *unrounded_y;  // instead of y
} Linear;

INLINE i64 padded_inputs(const Linear *a) { return CEIL(a->inputs, INPUT_BLOCK) * INPUT_BLOCK; }

INLINE void write_sums(const Linear *a, i64 row, i64 column, vec low, vec high) {
  const i64 at = row * a->outputs + column, width = MIN(PANEL, a->outputs - column);
  if (width == PANEL) {
    if (a->bias) low += *(const vec *)(a->bias + column), high += *(const vec *)(a->bias + column + LANES);
    if (a->y) store(a->y + at, low), store(a->y + at + LANES, high);
    else *(vec *)(a->unrounded_y + at) = low, *(vec *)(a->unrounded_y + at + LANES) = high;
    return;
  }
  const vec sums[2] = {low, high};
  for (i64 j = 0; j < width; j++) {
    const float sum = ((const float *)sums)[j] + (a->bias ? a->bias[column + j] : 0);
    if (a->y) a->y[at + j] = narrow(sum);
    else a->unrounded_y[at + j] = sum;
  }
}

void linear(const Linear *);
void linear_on_amx(const Linear *);
// One row by one panel, on the calling thread alone, with the bits that `linear` gives without AMX.
void linear_panel(const Linear *, i64 row, i64 panel);
