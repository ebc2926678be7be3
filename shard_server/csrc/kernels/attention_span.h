// A few queries of one KV head against one span of its keys.
#pragma once

#include "float_tile.h"
#include "pages.h"

namespace shardline {
namespace {

constexpr int kSpan = 128;             // keys per step of the running softmax
constexpr float kLog2e = 1.44269504f;  // scores are in powers of two, which are cheaper

// One head of one token, with its running softmax.
struct Query {
  int position, earliest;  // the keys that it sees
  float peak, mass, slope;
};

// scores[r][j] = q[r] . key[first + j], for j < count and a little past it.
template <int Rows, class P>
INLINE void score_span(const P& pages, const float* q, int head_size, int first, int count,
                       float (*scores)[kSpan]) {
  constexpr int kVectors = tile_vectors(Rows), kPages = ceil_div(kVectors * kLanes, kPageTokens);
  const int last = (count - 1) / kLanes * kLanes;
  for (int j = 0; j < count; j += kVectors * kLanes) {
    const typename P::Key* keys[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = pages.key(first + std::min(j + v * kLanes, last));
    }
    F sums[Rows][kVectors] = {};
    // The next keys, or after the last of them the first values.
    const void* next[kPages];
    UNROLL for (int i = 0; i < kPages; ++i) {
      const int at = j + (kPages + i) * kPageTokens;
      next[i] = pages.value(first + (i * kPageTokens < count ? i * kPageTokens : 0));
      if (at < count) next[i] = pages.key(first + at);
    }
    float_tile(sums, q, pages.width, keys, kPageTokens, head_size, [&](size_t k) PREFETCHES {
      constexpr size_t kBytes = sizeof(typename P::Key) * kPageTokens;
      if constexpr (P::kCold)
        UNROLL for (const void* page : next) prefetch<kBytes>(page, k * kBytes);
    });
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores[r] + j + v * kLanes, sums[r][v]);
    }
  }
}

// Caps, slopes and masks one query's scores.
OUTLINE void adjust(const Query& query, float* scores, int first, int count, float cap) {
  if (cap)
    for (int j = 0; j < count; j += kLanes) store(scores + j, capped(load(scores + j), cap));
  if (query.slope)
    for (int j = 0; j < count; j += kLanes) {
      const F distance = to_float(lane_index() + (first + j - query.position));
      store(scores + j, fmadd(distance, splat(query.slope), load(scores + j)));
    }
  if (query.earliest > first)
    std::fill_n(scores, std::min(query.earliest - first, count), -kInfinity);
  const int visible = query.position + 1 - first;
  for (int j = std::max(visible, 0) / kLanes * kLanes; j < count; j += kLanes)
    store(scores + j, lane_index() + j < visible ? load(scores + j) : splat(-kInfinity));
}

// Turns scores into weights, and gives what the earlier spans' sums must shrink by. A span that a
// query cannot see changes nothing. The rows go side by side, as each is one long chain.
template <int Rows>
OUTLINE void soften(Query* queries, float (*scores)[kSpan], int count, float* shrink) {
  F peaks[Rows], masses[Rows] = {};
  UNROLL for (int r = 0; r < Rows; ++r) peaks[r] = splat(queries[r].peak);
  for (int j = 0; j < count; j += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) peaks[r] = max(peaks[r], load(scores[r] + j));
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    const float peak = max_lanes(peaks[r]);
    shrink[r] = queries[r].peak - peak, queries[r].peak = peak;
  }
  for (int r = 0; r < Rows; r += kLanes) store(shrink + r, exp2_below_zero(load(shrink + r)));
  for (int j = 0; j < count; j += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F weights = exp2_below_zero(load(scores[r] + j) - queries[r].peak);
      store(scores[r] + j, weights);
      masses[r] += weights;
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) queries[r].mass =
      queries[r].mass * shrink[r] + sum_lanes(masses[r]);
}

template <int Rows, int Vectors, class P>
INLINE void mix_values(const P& pages, const float (*weights)[kSpan], const float* shrink,
                       int first, int count, int column, float* out) {
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load(out + r * pages.width + column + v * kLanes) * shrink[r];
    }
  }
  const int after = column + Vectors * kLanes < pages.width ? column + Vectors * kLanes : column;
  for (int j = 0; j < count; j += kPageTokens) {
    const typename P::Value* values[] = {pages.value(first + j) + column};
    // Two pages on; past the last, the next columns of the first ones.
    const int at = j + 2 * kPageTokens, again = at - round_up(count, kPageTokens);
    const auto* next = at < count ? pages.value(first + at) + column
                                  : pages.value(first + (again < count ? again : 0)) + after;
    const int depth = std::min(kPageTokens, count - j);
    float_tile(sums, weights[0] + j, kSpan, values, pages.width, depth, [&](size_t k) PREFETCHES {
      if constexpr (P::kCold) prefetch<sizeof *next * Vectors * kLanes>(next + k * pages.width);
    });
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(out + r * pages.width + column + v * kLanes, sums[r][v]);
    }
  }
}

// Multiplies by each key's scale, or with an offset by each value's.
template <int Rows, class P>
INLINE void apply_scales(const P& pages, float (*scores)[kSpan], int first, int count, int offset) {
  if (pages.scaled)
    for (int j = 0; j < count; j += kLanes) {
      const F scales = load(pages.scale(first + j) + offset);
      UNROLL for (int r = 0; r < Rows; ++r) store(scores[r] + j, load(scores[r] + j) * scales);
    }
}

template <int Rows, class P>
void attend_span(const Attention& op, const P& pages, Query* queries, const float* q, float* out,
                 int first) {
  const int head_size = op.head_size;
  constexpr int kVectors = tile_vectors(Rows);
  const int count = std::min(kSpan - first % kSpan, queries[Rows - 1].position + 1 - first);
  if (count <= 0) return;
  alignas(64) float scores[Rows][kSpan];
  float shrink[round_up(Rows, kLanes)] = {};
  score_span<Rows>(pages, q, head_size, first, count, scores);
  apply_scales<Rows>(pages, scores, first, count, 0);
  for (int r = 0; r < Rows; ++r)
    if (op.cap || op.slopes || queries[r].earliest > first ||
        queries[r].position + 1 < first + round_up(count, kLanes))
      adjust(queries[r], scores[r], first, count, op.cap * kLog2e);
  soften<Rows>(queries, scores, count, shrink);
  apply_scales<Rows>(pages, scores, first, count, kPageTokens);
  int column = 0;
  for (; column + kVectors * kLanes <= pages.width; column += kVectors * kLanes)
    mix_values<Rows, kVectors>(pages, scores, shrink, first, count, column, out);
  for (; column < pages.width; column += kLanes)
    mix_values<Rows, 1>(pages, scores, shrink, first, count, column, out);
}

}  // namespace
}  // namespace shardline
