// Paged attention with an online softmax; attention.py describes the layout.
//
// A vector's lanes are (query, head of the group) pairs. They share each key, so a draft tree
// costs little more than one token, and no sum runs across lanes.
#include "kernels.h"

#define KEYS 8  // per round

typedef struct {
  const float *q, *k, *v;
  i64 q_stride, k_stride, v_stride;
  float *out, *k_cache, *v_cache;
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

INLINE i64 mapped(const Attention *a, i64 slot) { return a->slot_map ? a->slot_map[slot] : slot; }

static void attend_tile(const Attention *a, i64 request, i64 kv_head, i64 first_pair) {
  const i64 dim = a->dim, group = a->heads / a->kv_heads, start = a->query_starts[request];
  const i64 queries = a->query_starts[request + 1] - start;
  const i64 prefix = a->mask ? a->lengths[request] : MAX(a->lengths[request] - queries, 0);
  const int32_t *slots = a->table + a->table_rows[request] * a->table_width;
  const int pairs = MIN(LANES, queries * group - first_pair);

  vec q[dim], out[dim], top = splat(-1e30f), total = splat(0);
  ivec position = {0};
  const uint8_t *mask[LANES];
  for (i64 d = 0; d < dim; d++) q[d] = out[d] = splat(0);
  for (int lane = 0; lane < pairs; lane++) {
    const i64 query = (first_pair + lane) / group;
    const i64 head = kv_head * group + (first_pair + lane) % group;
    const float *source = a->q + (start + query) * a->q_stride + head * dim;
    for (i64 d = 0; d < dim; d++) ((float *)q)[d * LANES + lane] = source[d] * (float)a->scale;
    if (a->sinks) top[lane] = a->sinks[head], total[lane] = 1;
    position[lane] = prefix + query;
    if (a->mask) {  // a node stands as far past the prefix as it has ancestors
      mask[lane] = a->mask + request * a->mask_stride + query * a->tail;
      position[lane] = prefix - 1;
      for (i64 j = 0; j < a->tail; j++) position[lane] += mask[lane][j];
    }
  }
  const ivec oldest = position - (int32_t)(a->window < 0 ? INT32_MAX : a->window);
  const i64 begin = a->window < 0 ? 0 : MAX(0, (a->mask ? prefix : position[0]) - a->window);
  const i64 end = MIN(a->table_width, a->mask ? prefix + a->tail : position[pairs - 1] + 1);
  ivec tail_position = (ivec){0} + (int32_t)prefix;

  for (i64 at = begin; at < end; at += KEYS) {
    const float *k[KEYS], *v[KEYS];
    vec score[KEYS];
    ivec visible[KEYS];
    UNROLL for (int j = 0; j < KEYS; j++) {
      const i64 offset = (mapped(a, slots[MIN(at + j, end - 1)]) * a->kv_heads + kv_head) * dim;
      const i64 next = (mapped(a, slots[MIN(at + j + KEYS, end - 1)]) * a->kv_heads + kv_head) * dim;
      k[j] = a->k_cache + offset, v[j] = a->v_cache + offset, score[j] = splat(0);
      for (i64 d = 0; d < dim; d += 16)
        __builtin_prefetch(a->k_cache + next + d, 0, 2), __builtin_prefetch(a->v_cache + next + d, 0, 2);
    }
    for (int j = 0; j < KEYS; j++) {
      const int32_t key = at + j;
      visible[j] = (ivec){0};
      if (key >= end) continue;
      if (a->mask && key >= prefix) {
        for (int lane = 0; lane < pairs; lane++) visible[j][lane] = -mask[lane][key - prefix];
        const ivec in_window = tail_position >= oldest;
        tail_position -= visible[j];
        visible[j] &= in_window;
      } else {
        visible[j] = (key <= position) & (key >= oldest);
      }
    }

    for (i64 d = 0; d < dim; d++) UNROLL for (int j = 0; j < KEYS; j++) score[j] += q[d] * k[j][d];
    vec new_top = top;
    UNROLL for (int j = 0; j < KEYS; j++) new_top = vmax(new_top, where(visible[j], score[j], top));
    const vec fade = where(top - new_top < -60.f, splat(0), vexp(top - new_top));
    top = new_top, total *= fade;
    UNROLL for (int j = 0; j < KEYS; j++) {
      // Weights under e^-60 change nothing, and their products would be slow subnormals.
      const vec gap = score[j] - top;
      total += score[j] = where(visible[j] & ~(gap < -60.f), vexp(gap), splat(0));
    }
    for (i64 d = 0; d < dim; d++) {
      vec even = out[d] * fade, odd = splat(0);
      UNROLL for (int j = 0; j < KEYS; j += 2)
        even += score[j] * v[j][d], odd += score[j + 1] * v[j + 1][d];
      out[d] = even + odd;
    }
  }

  for (int lane = 0; lane < pairs; lane++) {
    const i64 query = (first_pair + lane) / group;
    const i64 head = kv_head * group + (first_pair + lane) % group;
    float *y = a->out + ((start + query) * a->heads + head) * dim;
    const float share = total[lane] == 0 ? 0 : 1 / total[lane];
    for (i64 d = 0; d < dim; d++) y[d] = ((float *)out)[d * LANES + lane] * share;
  }
}

void attention(const Attention *a) {
  const i64 width = a->kv_heads * a->dim;
  if (a->write_slots) {
#pragma omp for schedule(static)
    for (i64 token = 0; token < a->query_starts[a->requests]; token++) {
      const i64 offset = mapped(a, a->write_slots[token]) * width;
      memcpy(a->k_cache + offset, a->k + token * a->k_stride, width * sizeof(float));
      memcpy(a->v_cache + offset, a->v + token * a->v_stride, width * sizeof(float));
    }
  }
  // Tiles are dealt in turn, which evens out long and short requests and causal rows.
  const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
  i64 turn = 0;
  for (i64 request = 0; request < a->requests; request++) {
    const i64 queries = a->query_starts[request + 1] - a->query_starts[request];
    for (i64 kv_head = 0; kv_head < a->kv_heads; kv_head++)
      for (i64 pair = 0; pair < queries * (a->heads / a->kv_heads); pair += LANES)
        if (turn++ % threads == thread) attend_tile(a, request, kv_head, pair);
  }
#pragma omp barrier
}
