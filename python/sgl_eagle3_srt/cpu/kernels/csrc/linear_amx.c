// The linear layer on AMX tiles, for bfloat16 panels; linear.h describes the weights.
//
// AMX multiplies only bfloat16. A float is the exact sum of three of them, and their products with
// a weight are exact too. So each row of x becomes three rows of terms, and nothing is rounded
// but the sums, which are float as in linear.c.
#include "linear.h"

#ifdef __AMX_BF16__
#include <immintrin.h>

#define TERMS (sizeof(real) == 2 ? 1 : 3)
#define TILE_ROWS 16
#define TILE_BYTES (TILE_ROWS * LINE)
#define BLOCK_BYTES (768 << 10)  // of terms, kept in L2 while the panels pass
#define MOST_ROWS 512

static const struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} FULL_TILES = {1, .row_bytes = {[0 ... 7] = LINE}, .rows = {[0 ... 7] = TILE_ROWS}};

// Terms lie as [tile of rows][block of inputs][row][input], so that each tile is contiguous.
static void split_row(const real *x, i64 inputs, i64 blocks, char *terms, i64 first_term) {
  for (i64 j = 0; j < blocks * INPUT_BLOCK; j += LANES) {
    real padded[LANES] = {0};
    if (j + LANES > inputs) memcpy(padded, x + j, MAX(0, inputs - j) * sizeof(real));
    vec rest = load(j + LANES > inputs ? padded : x + j);
    UNROLL for (uint64_t term = first_term; term < first_term + TERMS; term++) {
      const i64 tile = term / TILE_ROWS * blocks + j / INPUT_BLOCK;
      hvec *to = (hvec *)(terms + tile * TILE_BYTES + term % TILE_ROWS * LINE);
      to[j / LANES & 1] = __builtin_convertvector((uvec)rest >> 16, hvec);
      rest -= (vec)((uvec)rest & 0xffff0000u);
    }
  }
}

// One or two tiles of terms by a whole panel. Each block of inputs also fetches `lines` ahead.
INLINE void multiply(const char *terms, const char *panel, i64 blocks, vec (*sums)[2],
                     const char **ahead, i64 lines, const int is_pair) {
  const char *next = *ahead;
  _tile_zero(0);
  _tile_zero(1);
  if (is_pair) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (i64 block = 0; block < blocks; block++, terms += TILE_BYTES, panel += 2 * TILE_BYTES) {
    _tile_stream_loadd(4, terms, LINE);
    _tile_loadd(6, panel, 2 * LINE);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, panel + LINE, 2 * LINE);
    _tile_dpbf16ps(1, 4, 7);
    if (is_pair) {
      _tile_stream_loadd(5, terms + blocks * TILE_BYTES, LINE);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    for (i64 line = 0; line < lines; line++, next += LINE) __builtin_prefetch(next, 0, 2);
  }
  _tile_stored(0, &sums[0][0], sizeof *sums);
  _tile_stored(1, &sums[0][1], sizeof *sums);
  if (is_pair) {
    _tile_stored(2, &sums[TILE_ROWS][0], sizeof *sums);
    _tile_stored(3, &sums[TILE_ROWS][1], sizeof *sums);
  }
  *ahead = next;
}

// The compiler cannot see which memory the tile instructions read and write.
#define MEMORY_BARRIER() __asm__ volatile("" ::: "memory")

void linear_on_amx(const Linear *a) {
  const i64 blocks = CEIL(a->inputs, INPUT_BLOCK), panel_bytes = 2 * TILE_BYTES * blocks;
  const i64 block_rows = MIN(MOST_ROWS, MAX(1, BLOCK_BYTES / (TERMS * panel_bytes)) * 2 * TILE_ROWS);
  __asm__ volatile("ldtilecfg %0" ::"m"(FULL_TILES));
  for (i64 first = 0; first < a->rows; first += block_rows) {
    const i64 rows = MIN(block_rows, a->rows - first), tiles = CEIL(rows * TERMS, TILE_ROWS);
    const i64 passes = CEIL(tiles, 2), lines = CEIL(2 * TILE_ROWS, passes);
    char *terms = scratch(tiles * TILE_BYTES * (blocks + 2));
    vec (*sums)[2] = (void *)(terms + tiles * TILE_BYTES * blocks);
    for (i64 row = 0; row < rows; row++)
      split_row(a->x + (first + row) * a->x_stride, a->inputs, blocks, terms, row * TERMS);
#pragma omp for schedule(static) nowait
    for (i64 p = 0; p < CEIL(a->outputs, PANEL); p++) {
      const char *panel = a->weight->panels + p * panel_bytes;
      const char *ahead = panel + PREFETCH_BYTES + panel_bytes / passes * (passes - 1);
      for (i64 t = 0, row = 0; t < tiles; t += 2) {
        const char *own = terms + t * blocks * TILE_BYTES;
        MEMORY_BARRIER();
        if (t + 1 < tiles) multiply(own, panel, blocks, sums + t * TILE_ROWS, &ahead, lines, 1);
        else multiply(own, panel, blocks, sums + t * TILE_ROWS, &ahead, lines, 0);
        MEMORY_BARRIER();
        for (; row < MIN(rows, (t + 2) * TILE_ROWS / TERMS); row++) {
          vec low = splat(0), high = splat(0);
          UNROLL for (int term = TERMS - 1; term >= 0; term--)
            low += sums[row * TERMS + term][0], high += sums[row * TERMS + term][1];
          write_sums(a, first + row, p * PANEL, low, high);
        }
      }
    }
  }
  _tile_release();
#pragma omp barrier
}
#endif
