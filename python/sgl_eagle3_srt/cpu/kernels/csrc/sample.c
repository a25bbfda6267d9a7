// Draws a token from each of some rows, under top-k, top-p and min-p, without sorting.
//
// A token passes the filters if few enough, and little enough, outweigh it. So draw one, and test
// it. If it fails, so do all that weigh no more, and the next draw leaves them out.
#include "kernels.h"

#define BLOCK 256  // tokens whose weights are summed together

typedef struct {
  const float *scores;  // logits, or probabilities where there are no temperatures
  i64 vocabulary;
  const i64 *rows, *requests;
  i64 count;
  const float *temperatures, *top_ps, *min_ps;  // by request
  const int32_t *top_ks;
  i64 seed;
  i64 *tokens;
} Sample;

// SplitMix64, from 0 up to 1.
INLINE double uniform(uint64_t *state) {
  uint64_t z = *state += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

static float largest(const float *x, i64 count) {
  vec tops = splat(-INFINITY);
  float top = -INFINITY;
  i64 j = 0;
  for (; j + LANES <= count; j += LANES) tops = vmax(*(const vec *)(x + j), tops);
  for (int lane = 0; lane < LANES; lane++) top = MAX(tops[lane], top);
  for (; j < count; j++) top = MAX(x[j], top);
  return top;
}

typedef struct {
  double mass;
  i64 count;
} Above;

static Above weigh_above(float floor, const float *weights, i64 blocks, double *masses) {
  Above all = {0};
  ivec counts = {0};
  for (i64 block = 0; block < blocks; all.mass += masses[block++]) {
    vec sums = splat(0);
    UNROLL for (int j = 0; j < BLOCK; j += LANES) {
      const vec w = *(const vec *)(weights + block * BLOCK + j);
      sums += where(w > floor, w, splat(0)), counts -= w > floor;
    }
    masses[block] = 0;
    for (int lane = 0; lane < LANES; lane++) masses[block] += sums[lane];
  }
  for (int lane = 0; lane < LANES; lane++) all.count += counts[lane];
  return all;
}

// The token at which the weights above the floor add up to more than `mass`, or else the last.
static i64 token_at(double mass, float floor, const float *weights, i64 blocks, const double *masses) {
  i64 block = 0, token = 0;
  while (masses[blocks - 1] == 0) blocks--;
  for (; block < blocks - 1 && mass >= masses[block]; block++) mass -= masses[block];
  for (i64 j = block * BLOCK; j < (block + 1) * BLOCK && mass >= 0; j++)
    if (weights[j] > floor) mass -= weights[token = j];
  return token;
}

static i64 draw(const Sample *a, i64 row, i64 request, uint64_t random) {
  const i64 blocks = CEIL(a->vocabulary, BLOCK);
  const float *scores = a->scores + row * a->vocabulary, top = largest(scores, a->vocabulary);
  if (a->top_ks[request] <= 1) {
    for (i64 token = 0; token < a->vocabulary; token++)
      if (scores[token] == top) return token;
    return 0;
  }

  double *masses = scratch(blocks * (sizeof(double) + BLOCK * sizeof(float)));
  float *weights = (float *)(masses + blocks);  // the largest is 1
  memcpy(weights, scores, a->vocabulary * sizeof(float));
  for (i64 j = a->vocabulary; j < blocks * BLOCK; j++) weights[j] = -INFINITY;
  const float temperature = a->temperatures ? a->temperatures[request] : 0;
  for (vec *w = (vec *)weights; w < (vec *)(weights + blocks * BLOCK); w++) {
    const vec gap = (*w - top) / temperature;
    if (a->temperatures) *w = where(gap > -80.f, vexp(gap), splat(0));
    else *w /= top;
  }

  float floor = 0;
  Above above = weigh_above(floor, weights, blocks, masses);
  if (above.count == 0) return 0;  // no score is a number
  const double most_mass = a->top_ps[request] < 1 ? a->top_ps[request] * above.mass : INFINITY;
  for (;;) {
    const i64 token = token_at(uniform(&random) * above.mass, floor, weights, blocks, masses);
    above = weigh_above(floor = weights[token], weights, blocks, masses);
    const int passes = above.count < a->top_ks[request] && above.mass <= most_mass;
    if (above.count == 0 || (passes && floor >= a->min_ps[request])) return token;
  }
}

void sample(const Sample *a) {
#pragma omp for schedule(static)
  for (i64 j = 0; j < a->count; j++)
    a->tokens[j] = draw(a, a->rows[j], a->requests[j], a->seed + j);
}
