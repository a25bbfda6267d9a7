// The linear layer in vector registers; linear.h describes the weights.
#include "linear.h"

#define MAX_ROWS (LANES == 16 ? 8 : 6)  // what the registers hold
#define BLOCK_BYTES (256 << 10)         // of x, kept in L2 while the panels pass
#define INPUTS 4                        // in one round of the inner loop

#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define HAS_DOT_PRODUCTS
typedef real operand;
#else
typedef float operand;
#endif

// A panel's tiles share the fetching of what follows, so that memory works while all of them do.
typedef struct {
  const char *next;
  i64 step;  // for each cache line of the panel
} Fetch;

// Or the compiler interleaves inputs, and spills.
#define KEEP_IN_REGISTERS(low, high) __asm__("" : "+v"(low), "+v"(high))

INLINE vec weights_of(const uvec *two_inputs, int input, int half, const int is_bfloat16) {
  if (!is_bfloat16) return (vec)two_inputs[2 * input + half];
  if (input) return (vec)(two_inputs[half] & 0xffff0000u);
  return (vec)(two_inputs[half] << 16);
}

INLINE void add_two_inputs(const char *weights, const operand *x, i64 stride, vec *low, vec *high,
                           const int rows, const int is_bfloat16) {
  const uvec *w = (const uvec *)weights;
#ifdef HAS_DOT_PRODUCTS
  const uvec w_low = w[0], w_high = w[1];
  UNROLL for (int r = 0; r < rows; r++) {
    uint32_t both;
    memcpy(&both, x + r * stride, sizeof both);
    __asm__("vdpbf16ps %2, %3, %0; vdpbf16ps %2, %4, %1"
            : "+&v"(low[r]), "+&v"(high[r])
            : "v"(both + (uvec){0}), "v"(w_low), "v"(w_high));
  }
#else
  UNROLL for (int k = 0; k < 2; k++) {
    const vec w_low = weights_of(w, k, 0, is_bfloat16), w_high = weights_of(w, k, 1, is_bfloat16);
    UNROLL for (int r = 0; r < rows; r++) {
      const vec value = splat(x[r * stride + k]);
      low[r] += value * w_low, high[r] += value * w_high;
      KEEP_IN_REGISTERS(low[r], high[r]);
    }
  }
#endif
}

typedef struct {
  const operand *x;  // whole rounds of inputs
  i64 stride, row, column;
  const char *panel;
  Fetch fetch;
} Tile;

INLINE void multiply(const Linear *a, Tile t, vec (*sums)[2], const int rows, const int is_bfloat16) {
  const i64 input_bytes = PANEL * (is_bfloat16 ? 2 : 4);
  vec low[MAX_ROWS], high[MAX_ROWS];
  UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
  for (const operand *end = t.x + a->inputs; t.x < end; t.x += INPUTS) {
    UNROLL for (int line = 0; line < INPUTS * input_bytes / LINE; line++)
      __builtin_prefetch(t.fetch.next, 0, 2), t.fetch.next += t.fetch.step;
    UNROLL for (int k = 0; k < INPUTS; k += 2, t.panel += 2 * input_bytes)
      add_two_inputs(t.panel, t.x + k, t.stride, low, high, rows, is_bfloat16);
  }
  UNROLL for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
}

// Constant arguments let the compiler keep every sum in a register.
#define TILE_OF(n)                                                               \
  case n:                                                                        \
    if (sizeof(real) == 2 || a->weight->is_bfloat16) multiply(a, t, sums, n, 1); \
    else multiply(a, t, sums, n, 0);                                             \
    break;

static void multiply_any(const Linear *a, Tile t, i64 rows) {
  vec sums[MAX_ROWS][2];
  switch (rows) {
    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
#if MAX_ROWS == 8
    TILE_OF(7) TILE_OF(8)
#endif
  }
  for (i64 r = 0; r < rows; r++) write_sums(a, t.row + r, t.column, sums[r][0], sums[r][1]);
}

// Rows of x as they are, or a copy that is widened or padded.
static const operand *operands(const Linear *a, i64 first, i64 rows, i64 *stride) {
  const real *x = a->x + first * a->x_stride;
  const int is_same_type = sizeof(operand) == sizeof(real);
  *stride = a->x_stride;
  if (is_same_type && a->inputs % INPUTS == 0) return (const operand *)x;
  const i64 inputs = a->inputs, width = *stride = padded_inputs(a);
  operand *copy = scratch(rows * width * sizeof(operand));
  for (operand *to = copy; to < copy + rows * width; to += width, x += a->x_stride) {
    for (i64 j = 0; j < inputs; j++) to[j] = is_same_type ? x[j] : widen(x[j]);
    for (i64 j = inputs; j < width; j++) to[j] = 0;
  }
  return copy;
}

INLINE i64 bytes_of_a_panel(const Linear *a) {
  return padded_inputs(a) * PANEL * (a->weight->is_bfloat16 ? 2 : 4);
}

void linear_panel(const Linear *a, i64 row, i64 p) {
  i64 stride;
  const operand *x = operands(a, row, 1, &stride);
  const char *panel = a->weight->panels + p * bytes_of_a_panel(a);
  multiply_any(a, (Tile){x, stride, row, p * PANEL, panel, {panel + PREFETCH_BYTES, LINE}}, 1);
}

void linear(const Linear *a) {
#ifdef __AMX_BF16__
  if (a->weight->is_bfloat16) return linear_on_amx(a);
#endif
  const i64 panel_bytes = bytes_of_a_panel(a);
  const i64 block = MAX(4, BLOCK_BYTES / (a->inputs * 4 * MAX_ROWS)) * MAX_ROWS;
  for (i64 first = 0, stride; first < a->rows; first += block) {
    const i64 rows = MIN(block, a->rows - first), tiles = CEIL(rows, MAX_ROWS);
    const i64 share = panel_bytes / tiles, step = CEIL(LINE, tiles);
    const operand *x = operands(a, first, rows, &stride);
#pragma omp for schedule(static) nowait
    for (i64 p = 0; p < CEIL(a->outputs, PANEL); p++)
      for (i64 t = 0; t < tiles; t++) {
        const i64 start = rows * t / tiles, stop = rows * (t + 1) / tiles;
        const char *panel = a->weight->panels + p * panel_bytes;
        const Fetch fetch = {panel + PREFETCH_BYTES + share * (tiles - 1 + t), step};
        const Tile tile = {x + start * stride, stride, first + start, p * PANEL, panel, fetch};
        multiply_any(a, tile, stop - start);
      }
  }
#pragma omp barrier
}
