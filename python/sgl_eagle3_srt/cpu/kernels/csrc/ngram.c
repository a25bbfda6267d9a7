// sgl_eagle3/drafting/ngram_drafter.py in C, on its tensors. ngram.py and scoring.py explain it.
#include "kernels.h"

enum { ELSEWHERE, RIVAL, SHARED, FIRST_OWN, LATER_OWN };
#define NEVER (1LL << 40)

typedef struct {
  int32_t *text, *after;
  i64 capacity, slots;
  const i64 *factors;
  i64 grams, longest_gram, longest_match;
  float *counts;  // hits, then tries
  i64 cells;
  const i64 *match_edges;
  i64 edges, sureness_levels, cost_units;
} State;

typedef struct {
  i64 token, parent, depth, cell, cost;  // a parent of -1 is the root
} Candidate;

INLINE int32_t *token_at(const State *s, i64 row, i64 position) {
  return s->text + row * s->capacity + (position & (s->capacity - 1));
}

static int32_t *slot_before(const State *s, i64 row, i64 position, i64 gram) {
  i64 hash = 0;
  for (i64 back = 0; back < s->longest_gram; back++)
    hash += (*token_at(s, row, position - 1 - back) + 2) * s->factors[gram * s->longest_gram + back];
  return s->after + row * s->slots + (hash >> 20 & (s->slots - 1));
}

// Returns the length of the match.
static i64 continuation(const State *s, i64 row, i64 length, i64 count, Candidate *found) {
  i64 matched = -1, start = 0;
  for (i64 gram = 0; gram < s->grams; gram++) {
    i64 at = *slot_before(s, row, length, gram), n = 0;
    while (n < s->longest_match && *token_at(s, row, at - 1 - n) == *token_at(s, row, length - 1 - n))
      n++;
    if (n > matched) matched = n, start = at;
  }
  for (i64 i = 0; i < count; i++)
    found[i].token = MAX(0, *token_at(s, row, start + i % MAX(1, length - start)));
  return matched;
}

static void price(const State *s, Candidate *all, i64 i, i64 kind, i64 matched, float chance) {
  Candidate *c = all + i;
  i64 match = 0;
  while (kind != ELSEWHERE && match < s->edges && s->match_edges[match] < matched + c->depth)
    match++;
  const i64 top = s->sureness_levels - 1;
  const i64 sureness = chance > 0 ? MIN(top, sqrtf(chance) * s->sureness_levels) : 0;
  c->cell = (kind * (s->edges + 1) + match) * s->sureness_levels + sureness;
  c->cost = (i64)(logf(s->counts[s->cells + c->cell] / s->counts[c->cell]) * s->cost_units);
  if (c->parent >= 0) c->cost += all[c->parent].cost;
}

typedef struct {
  State state;
  const i64 *rows, *lengths, *tokens, *parents;  // a chain has no parents
  const float *scores;
  i64 requests, nodes;
  Candidate *candidates;
  i64 *merged_tokens, *merged_parents;
  uint8_t *looked_up;
  i64 *costs;
} Merge;

// Fills in a request's candidates. Returns how many of the continuation the head has drafted too.
static i64 offer(const Merge *a, i64 request, Candidate *all) {
  const i64 n = a->nodes, first = request * n;
  const i64 matched = continuation(&a->state, a->rows[request], a->lengths[request], n, all + n);
  i64 shared = 0, last_shared = -1;
  char is_shared[n];
  for (i64 i = 0; i < n; i++) {
    // Parents come first, unless NaN scores have upset the order.
    const i64 parent = all[i].parent = (a->parents ? MIN(a->parents[first + i], i) : i) - 1;
    all[i].token = a->tokens[first + i];
    all[i].depth = parent < 0 ? 0 : all[parent].depth + 1;
    const int is_on_path = parent < 0 || is_shared[parent];
    is_shared[i] = is_on_path && all[i].token == all[n + all[i].depth].token;
    if (is_shared[i]) shared++, last_shared = i;
    const i64 kind = is_shared[i] ? SHARED : is_on_path ? RIVAL : ELSEWHERE;
    const float *scores = a->scores + first;
    const float chance = parent < 0 ? scores[i] : scores[i] / scores[parent];
    price(&a->state, all, i, kind, matched, chance);
  }
  for (i64 i = 0; i < n; i++) {
    all[n + i].depth = i, all[n + i].cost = NEVER;
    all[n + i].parent = i == shared ? last_shared : n + i - 1;
    if (i >= shared) price(&a->state, all, n + i, i == shared ? FIRST_OWN : LATER_OWN, matched, 0);
  }
  return shared;
}

// Makes a candidate the request's merged node at that place.
INLINE void place(const Merge *a, i64 request, i64 node, const Candidate *all, i64 candidate) {
  const i64 at = request * a->nodes + node;
  a->merged_tokens[at] = all[candidate].token, a->costs[at] = all[candidate].cost;
  a->looked_up[at] = candidate >= a->nodes;
}

static void best_tree(const Merge *a, i64 request, const Candidate *all) {
  const i64 n = a->nodes;
  i64 ranks[2 * n];
  for (i64 i = 0; i < 2 * n; i++) {
    ranks[i] = 0;
    for (i64 j = 0; j < 2 * n; j++) ranks[i] += all[j].cost < all[i].cost + (j < i);
    if (ranks[i] >= n) continue;
    place(a, request, ranks[i], all, i);
    a->merged_parents[request * n + ranks[i]] = all[i].parent < 0 ? 0 : ranks[all[i].parent] + 1;
  }
}

static void best_chain(const Merge *a, i64 request, const Candidate *all, i64 shared) {
  const i64 n = a->nodes;
  const float units = a->state.cost_units;
  i64 gain = 0;
  for (i64 i = shared; i < n; i++)
    gain += (i64)(units * units * expf(all[n + i].cost / -units)) -
            (i64)(units * units * expf(all[i].cost / -units));
  for (i64 i = 0; i < n; i++) place(a, request, i, all, gain > 0 && i >= shared ? n + i : i);
}

void merge(const Merge *a) {
#pragma omp single
  for (i64 request = 0; request < a->requests; request++) {
    Candidate *all = a->candidates + request * 2 * a->nodes;
    const i64 shared = offer(a, request, all);
    if (a->parents) best_tree(a, request, all);
    else best_chain(a, request, all, shared);
  }
}

typedef struct {
  State state;
  const i64 *rows, *lengths, *tokens, *counts;
  i64 requests, width;
  const Candidate *candidates;
  i64 candidates_each;
} Accept;

static void learn(const State *s, const Candidate *all, i64 n, const i64 *tokens, i64 count) {
  char is_right[n + 1];
  for (i64 i = 0; i < n; i++) {
    const Candidate *c = all + i;
    const int tried = c->cost != NEVER && c->depth < count && (c->parent < 0 || is_right[c->parent]);
    is_right[i] = tried && c->token == tokens[c->depth];
    if (tried) s->counts[c->cell] += is_right[i], s->counts[s->cells + c->cell]++;
  }
}

void note_accepted(const Accept *a) {
  const State *s = &a->state;
#pragma omp single
  for (i64 request = 0; request < a->requests; request++) {
    const i64 row = a->rows[request], length = a->lengths[request], count = a->counts[request];
    const i64 *tokens = a->tokens + request * a->width, each = a->candidates_each;
    for (i64 i = 0; i < a->width; i++) *token_at(s, row, length + i) = tokens[i];
    for (i64 position = length; position < length + count; position++)
      for (i64 gram = 0; gram < s->grams; gram++) {
        int32_t *slot = slot_before(s, row, position, gram);
        *slot = MAX(*slot, position);
      }
    learn(s, a->candidates + request * each, each, tokens, count);
  }
}
