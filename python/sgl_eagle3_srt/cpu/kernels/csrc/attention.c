// Paged attention with an online softmax; attention.py describes the layout.
//
// A vector's lanes are (query, head of the group) pairs. They share each key, so a draft tree
// costs little more than one token, and no sum runs across lanes. Each span of keys gets a softmax
// of its own, and spans are merged in order. So threads can share one long request, and the result
// is the same when they do not.
#include "kernels.h"

#define KEYS 8  // per round
#define SPAN 256
#define VECS 3            // in a tile, at most
#define TILES_A_THREAD 4  // with fewer, threads share tiles

typedef struct {
  const real *q, *k, *v;
  i64 q_stride, k_stride, v_stride;
  real *out, *k_cache, *v_cache;
  const i64 *write_slots, *slot_map;
  const int32_t *table;
  i64 table_width;
  const i64 *table_rows, *lengths, *query_starts;
  i64 requests;
  const uint8_t *mask;
  i64 mask_stride, tail, heads, kv_heads, dim, window;
  const float *sinks;
  double scale;
} Attention;

// Some pairs of one request and KV head, and the keys from `begin` to `end` that any of them sees.
typedef struct {
  i64 request, kv_head, first_pair, pairs, vecs, prefix, begin, end;
} Tile;

// A softmax under way is dim + 2 rows: the top score, the total weight, and the weighted values.
typedef vec Row[VECS];
enum { TOP, TOTAL, OUT };
#define LANE(row, lane) ((row)[(lane) / LANES][(lane) % LANES])
#define EACH_VEC UNROLL for (int n = 0; n < vecs; n++)

INLINE i64 mapped(const Attention *a, i64 slot) { return a->slot_map ? a->slot_map[slot] : slot; }
INLINE i64 group(const Attention *a) { return a->heads / a->kv_heads; }
INLINE i64 query_of(const Attention *a, const Tile *t, int lane) {
  return (uint32_t)(t->first_pair + lane) / (uint32_t)group(a);
}
INLINE i64 head_of(const Attention *a, const Tile *t, int lane) {
  return t->kv_head * group(a) + (uint32_t)(t->first_pair + lane) % (uint32_t)group(a);
}
INLINE const uint8_t *mask_of(const Attention *a, const Tile *t, int lane) {
  return a->mask + t->request * a->mask_stride + query_of(a, t, lane) * a->tail;
}
INLINE i64 spans(const Tile *t) { return CEIL(t->end, SPAN) - t->begin / SPAN; }

// Weights under e^-60 change nothing, and their products would be slow subnormals.
INLINE vec weight(vec gap) { return where(gap < -60.f, splat(0), vexp(gap)); }

// Steps through all tiles, from one that is all zeros.
static int next_tile(const Attention *a, Tile *t) {
  for (t->first_pair += t->pairs; t->request < a->requests; t->first_pair = 0) {
    const i64 queries = a->query_starts[t->request + 1] - a->query_starts[t->request];
    t->pairs = MIN(VECS * LANES, queries * group(a) - t->first_pair);
    if (t->pairs > 0) {
      const i64 length = a->lengths[t->request];
      t->vecs = CEIL(t->pairs, LANES);
      t->prefix = a->mask ? length : MAX(length - queries, 0);
      const i64 first = t->prefix + (a->mask ? 0 : query_of(a, t, 0));
      const i64 last = t->prefix + (a->mask ? a->tail - 1 : query_of(a, t, t->pairs - 1));
      t->end = MIN(a->table_width, last + 1);
      t->begin = a->window < 0 ? 0 : MIN(t->end, MAX(0, first - a->window));
      return 1;
    }
    if (++t->kv_head == a->kv_heads) t->kv_head = 0, t->request++;
  }
  return 0;
}

static void load_queries(const Attention *a, const Tile *t, Row *q) {
  for (i64 d = 0; d < a->dim; d++) q[d][t->vecs - 1] = splat(0);
  for (int lane = 0; lane < t->pairs; lane++) {
    const i64 token = a->query_starts[t->request] + query_of(a, t, lane);
    const real *source = a->q + token * a->q_stride + head_of(a, t, lane) * a->dim;
    for (i64 d = 0; d < a->dim; d++) LANE(q[d], lane) = widen(source[d]) * (float)a->scale;
  }
}

INLINE void clear(Row *softmax, i64 dim, i64 vecs) {
  for (i64 row = 0; row < OUT + dim; row++)
    for (int n = 0; n < vecs; n++) softmax[row][n] = splat(row == TOP ? -1e30f : 0);
}

INLINE const float *as_floats(const real *x, float *copy, i64 dim) {
  if (sizeof(real) == sizeof(float)) return (const float *)x;
  i64 d = 0;
  for (; d + LANES <= dim; d += LANES) *(vec *)(copy + d) = load(x + d);
  for (; d < dim; d++) copy[d] = widen(x[d]);
  return copy;
}

// A little with each dimension, so that memory works while the arithmetic does.
INLINE void fetch_part(const real *cache, const i64 *offsets, i64 d) {
  __builtin_prefetch(cache + offsets[d & KEYS - 1] + (d & -KEYS), 0, 2);
}

INLINE void attend_span(const Attention *a, const Tile *t, const Row *q, i64 span, Row *softmax,
                        const int vecs) {
  const i64 dim = a->dim, start = (t->begin / SPAN + span) * SPAN, stop = MIN(start + SPAN, t->end);
  const int32_t *slots = a->table + a->table_rows[t->request] * a->table_width;
  const int at_once = LANES == 16 || vecs == 1 ? KEYS : KEYS / 2;  // what the registers hold

  const uint8_t *mask[VECS * LANES];
  ivec position[VECS] = {0}, tail_position[VECS] = {0}, oldest[VECS];
  for (int lane = 0; lane < t->pairs; lane++) {
    LANE(position, lane) = t->prefix + (a->mask ? -1 : query_of(a, t, lane));
    LANE(tail_position, lane) = t->prefix;
    if (!a->mask) continue;
    mask[lane] = mask_of(a, t, lane);
    for (i64 j = 0; j < a->tail; j++) {  // a node stands as far past the prefix as it has ancestors
      LANE(position, lane) += mask[lane][j];
      LANE(tail_position, lane) += mask[lane][j] && t->prefix + j < start;
    }
  }
  EACH_VEC oldest[n] = position[n] - (int32_t)(a->window < 0 ? INT32_MAX : a->window);
  clear(softmax, dim, vecs);

  for (i64 at = MAX(start, t->begin / KEYS * KEYS); at < stop; at += KEYS) {
    const float *k[KEYS], *v[KEYS];
    i64 next[KEYS];
    float widened[2][KEYS][dim];
    ivec visible[KEYS][VECS];
    for (int j = 0; j < KEYS; j++) {
      const int32_t key = at + j;
      const i64 slot = mapped(a, slots[MAX(t->begin, MIN(key, t->end - 1))]);
      const i64 ahead = mapped(a, slots[MIN(key + 2 * KEYS, t->end - 1)]);
      const i64 offset = (slot * a->kv_heads + t->kv_head) * dim;
      next[j] = (ahead * a->kv_heads + t->kv_head) * dim;
      k[j] = as_floats(a->k_cache + offset, widened[0][j], dim);
      v[j] = as_floats(a->v_cache + offset, widened[1][j], dim);
      if (key >= t->end) {
        EACH_VEC visible[j][n] = (ivec){0};
      } else if (a->mask && key >= t->prefix) {
        ivec sees[VECS] = {0};
        for (int lane = 0; lane < t->pairs; lane++) LANE(sees, lane) = -mask[lane][key - t->prefix];
        EACH_VEC visible[j][n] = sees[n] & (tail_position[n] >= oldest[n]), tail_position[n] -= sees[n];
      } else {
        EACH_VEC visible[j][n] = (key <= position[n]) & (key >= oldest[n]);
      }
    }

    vec score[KEYS][VECS], fade[VECS];
    UNROLL for (int first = 0; first < KEYS; first += at_once) {
      UNROLL for (int j = first; j < first + at_once; j++) EACH_VEC score[j][n] = splat(0);
      for (i64 d = 0; d < dim; d++) {
        if (!first) fetch_part(a->k_cache, next, d);
        UNROLL for (int j = first; j < first + at_once; j++) EACH_VEC score[j][n] += q[d][n] * k[j][d];
      }
    }
    EACH_VEC {
      const vec before = softmax[TOP][n];
      vec top = before;
      UNROLL for (int j = 0; j < KEYS; j++) top = vmax(top, where(visible[j][n], score[j][n], before));
      vec added = splat(0);
      UNROLL for (int j = 0; j < KEYS; j++)
        added += score[j][n] = where(visible[j][n], weight(score[j][n] - top), splat(0));
      fade[n] = weight(before - top);
      softmax[TOP][n] = top, softmax[TOTAL][n] = softmax[TOTAL][n] * fade[n] + added;
    }
    UNROLL for (int first = 0; first < KEYS; first += at_once)
      for (i64 d = 0; d < dim; d++) {
        if (!first) fetch_part(a->v_cache, next, d);
        vec out[VECS];
        EACH_VEC out[n] = softmax[OUT + d][n] * (first ? splat(1) : fade[n]);
        EACH_VEC __asm__("" : "+v"(out[n]));  // so that every variant fuses the same products
        UNROLL for (int j = first; j < first + at_once; j++) EACH_VEC out[n] += score[j][n] * v[j][d];
        EACH_VEC softmax[OUT + d][n] = out[n];
      }
  }
}

// Constant arguments let the compiler keep the scores in registers.
static void attend_any_span(const Attention *a, const Tile *t, const Row *q, i64 span, Row *softmax) {
  if (t->vecs == 1) attend_span(a, t, q, span, softmax, 1);
  else if (t->vecs == 2) attend_span(a, t, q, span, softmax, 2);
  else attend_span(a, t, q, span, softmax, 3);
}

// Merges the tile's spans, which are computed here unless `done` has them, and writes the result.
static void finish(const Attention *a, const Tile *t, const Row *done) {
  const i64 rows = OUT + a->dim;
  Row q[a->dim], own[rows], whole[rows];
  clear(whole, a->dim, t->vecs);
  for (int lane = 0; a->sinks && lane < t->pairs; lane++)
    LANE(whole[TOP], lane) = a->sinks[head_of(a, t, lane)], LANE(whole[TOTAL], lane) = 1;
  if (!done) load_queries(a, t, q);
  for (i64 span = 0; span < spans(t); span++) {
    if (!done) attend_any_span(a, t, q, span, own);
    const Row *part = done ? done + span * rows : own;
    for (int n = 0; n < t->vecs; n++) {
      const vec top = vmax(whole[TOP][n], part[TOP][n]);
      const vec kept = weight(whole[TOP][n] - top), added = weight(part[TOP][n] - top);
      whole[TOP][n] = top;
      for (i64 row = TOTAL; row < rows; row++) {
        vec sum = whole[row][n] * kept;
        __asm__("" : "+v"(sum));
        whole[row][n] = sum + part[row][n] * added;
      }
    }
  }
  for (int lane = 0; lane < t->pairs; lane++) {
    const i64 token = a->query_starts[t->request] + query_of(a, t, lane);
    real *y = a->out + (token * a->heads + head_of(a, t, lane)) * a->dim;
    const float total = LANE(whole[TOTAL], lane), share = total == 0 ? 0 : 1 / total;
    for (i64 d = 0; d < a->dim; d++) y[d] = narrow(LANE(whole[OUT + d], lane) * share);
  }
}

// Each thread takes a run of all the tiles' spans. Returns their results, in that order.
static const Row *share_spans(const Attention *a, i64 count) {
  const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads(), rows = OUT + a->dim;
  Row q[a->dim], *done;
#pragma omp single copyprivate(done)
  done = scratch(count * rows * sizeof(Row));
  i64 before = 0;
  for (Tile t = {0}; next_tile(a, &t); before += spans(&t)) {
    const i64 first = MAX(0, count * thread / threads - before);
    const i64 last = MIN(spans(&t), count * (thread + 1) / threads - before);
    if (first < last) load_queries(a, &t, q);
    for (i64 span = first; span < last; span++)
      attend_any_span(a, &t, q, span, done + (before + span) * rows);
  }
#pragma omp barrier
  return done;
}

void attention(const Attention *a) {
  const i64 width = a->kv_heads * a->dim;
  if (a->write_slots) {
#pragma omp for schedule(static)
    for (i64 token = 0; token < a->query_starts[a->requests]; token++) {
      const i64 offset = mapped(a, a->write_slots[token]) * width;
      memcpy(a->k_cache + offset, a->k + token * a->k_stride, width * sizeof(real));
      memcpy(a->v_cache + offset, a->v + token * a->v_stride, width * sizeof(real));
    }
  }
  const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
  i64 tiles = 0, all_spans = 0, turn = 0;
  for (Tile t = {0}; tiles < TILES_A_THREAD * threads && next_tile(a, &t); tiles++)
    all_spans += spans(&t);
  const int is_shared = threads > 1 && tiles < TILES_A_THREAD * threads && all_spans > tiles;
  const Row *done = is_shared ? share_spans(a, all_spans) : NULL;
  // Tiles are dealt in turn, which evens out long and short requests and causal rows.
  for (Tile t = {0}; next_tile(a, &t); done += done ? spans(&t) * (OUT + a->dim) : 0)
    if (turn++ % threads == thread) finish(a, &t, done);
#pragma omp barrier
}
