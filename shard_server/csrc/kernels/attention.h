// Paged attention for any mix of prefill and decode. A task takes one KV head with all its query
// heads, for a few consecutive tokens. Keys come from the cache even for the current chunk, in
// spans fixed by absolute position, so how a prompt was chunked cannot change a result.
#pragma once

#include "float_tile.h"
#include "pages.h"

namespace shardline {
namespace {

constexpr int kSpan = 128;  // keys per step of the running softmax
constexpr int kTaskQueries = 48;

// One head of one token, with its running softmax.
struct Query {
  int position, earliest;  // the keys that it sees
  float peak, mass, slope;
};

// scores[r][j] = q[r] . key[first + j], for j < count and a little past it.
template <int Rows, bool Prefetch, class T>
INLINE void score_span(const Pages<T>& pages, const float* q, int head_size, int first, int count,
                       float (*scores)[kSpan]) {
  constexpr int kVectors = tile_vectors(Rows);
  const int last = (count - 1) / kLanes * kLanes;
  for (int j = 0; j < count; j += kVectors * kLanes) {
    const T* keys[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = pages.key(first + std::min(j + v * kLanes, last));
    }
    F sums[Rows][kVectors] = {};
    // A page's values lie right after its keys, and are needed next.
    float_tile<Rows, kVectors, Prefetch>(sums, q, pages.width, keys, kPageTokens, head_size,
                                         sizeof(T) * kPageTokens * pages.width);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores[r] + j + v * kLanes, sums[r][v]);
    }
  }
}

// Turns scores into weights, and returns what the earlier spans' sum must shrink by. A span that
// the query cannot see changes nothing.
INLINE float soften(Query& query, float* scores, int first, int count, float cap) {
  if (cap)
    for (int j = 0; j < count; j += kLanes) store(scores + j, capped(load(scores + j), cap));
  if (query.slope)
    for (int j = 0; j < count; j += kLanes) {
      const F distance = to_float(lane_index() + (first + j - query.position));
      store(scores + j, fmadd(distance, splat(query.slope), load(scores + j)));
    }
  std::fill_n(scores, std::clamp(query.earliest - first, 0, count), -kInfinity);
  const int visible = query.position + 1 - first;
  for (int j = std::max(visible, 0) / kLanes * kLanes; j < count; j += kLanes)
    store(scores + j, lane_index() + j < visible ? load(scores + j) : splat(-kInfinity));
  F peaks = splat(query.peak), masses{};
  for (int j = 0; j < count; j += kLanes) peaks = max(peaks, load(scores + j));
  const float peak = max_lanes(peaks), shrink = exp(splat(query.peak - peak))[0];
  for (int j = 0; j < count; j += kLanes) {
    const F weights = exp(load(scores + j) - peak);
    store(scores + j, weights);
    masses += weights;
  }
  query.peak = peak;
  query.mass = query.mass * shrink + sum_lanes(masses);
  return shrink;
}

template <int Rows, int Vectors, class T>
INLINE void mix_values(const Pages<T>& pages, const float (*weights)[kSpan], const float* shrink,
                       int first, int count, int column, float* out) {
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load(out + r * pages.width + column + v * kLanes) * shrink[r];
    }
  }
  for (int j = 0; j < count; j += kPageTokens) {
    const typename Pages<T>::Value* values[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      values[v] = pages.value(first + j) + column + v * kLanes;
    }
    float_tile(sums, weights[0] + j, kSpan, values, pages.width, std::min(kPageTokens, count - j));
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(out + r * pages.width + column + v * kLanes, sums[r][v]);
    }
  }
}

// Multiplies by each key's scale, or with an offset by each value's.
template <int Rows, class T>
INLINE void apply_scales(const Pages<T>& pages, float (*scores)[kSpan], int first, int count,
                         int offset) {
  if constexpr (kLevels<T> > 0)
    for (int j = 0; j < count; j += kLanes) {
      const F scales = load(pages.scale(first + j) + offset);
      UNROLL for (int r = 0; r < Rows; ++r) store(scores[r] + j, load(scores[r] + j) * scales);
    }
}

template <int Rows, class T>
void attend_span(const Attention& op, const Pages<T>& pages, Query* queries, const float* q,
                 float* out, int first, bool cold) {
  const int head_size = op.head_size;
  constexpr int kVectors = tile_vectors(Rows);
  const int count = std::min(kSpan - first % kSpan, queries[Rows - 1].position + 1 - first);
  if (count <= 0) return;
  alignas(64) float scores[Rows][kSpan];
  float shrink[Rows];
  if (cold)
    score_span<Rows, true>(pages, q, head_size, first, count, scores);
  else
    score_span<Rows, false>(pages, q, head_size, first, count, scores);
  apply_scales<Rows>(pages, scores, first, count, 0);
  for (int r = 0; r < Rows; ++r) shrink[r] = soften(queries[r], scores[r], first, count, op.cap);
  apply_scales<Rows>(pages, scores, first, count, kPageTokens);
  int column = 0;
  for (; column + kVectors * kLanes <= pages.width; column += kVectors * kLanes)
    mix_values<Rows, kVectors>(pages, scores, shrink, first, count, column, out);
  for (; column < pages.width; column += kLanes)
    mix_values<Rows, 1>(pages, scores, shrink, first, count, column, out);
}

template <class T>
void attend(const Attention& op, size_t row, int tokens, int kv_head) {
  const Pages<T> pages(op, op.seats[row], kv_head);
  const int first_head = std::max(0, kv_head * op.group - op.skipped);
  const int heads = std::min(op.heads, (kv_head + 1) * op.group - op.skipped) - first_head;
  const int count = tokens * heads, size = op.head_size, width = pages.width;

  float* q = static_cast<float*>(
      scratch(Scratch::task, count * (2 * width * sizeof(float) + sizeof(Query))));
  float* out = q + count * width;
  Query* queries = reinterpret_cast<Query*>(out + count * width);
  std::fill_n(out, count * width, 0.f);
  for (int i = 0; i < count; ++i) {
    const size_t token = row + i / heads, head = first_head + i % heads;
    const float* from = op.qkv + (token * (op.heads + 2 * op.kv_heads) + head) * size;
    for (int d = 0; d < size; ++d) q[i * width + d] = from[d] * (op.scale * pages.key_scale);
    const int position = op.positions[token];
    // A sink is a key without a value. Without one the peak is still finite, so that a span which
    // the query cannot see makes no NaN.
    queries[i] = {position, op.window ? std::max(0, position + 1 - op.window) : 0,
                  op.sinks ? op.sinks[head] : -1e30f, op.sinks ? 1.f : 0.f,
                  op.slopes ? op.slopes[head] : 0};
  }

  // Pages before the window's may belong to another sequence by now.
  for (int first = queries[0].earliest / kPageTokens * kPageTokens;
       first <= queries[count - 1].position; first += kSpan - first % kSpan)
    for (int i = 0; i < count; i += kFloatRows)
      with_constant<kFloatRows>(count - i, [&](auto height) {
        attend_span<height()>(op, pages, queries + i, q + i * width, out + i * width, first,
                              i == 0);
      });

  for (int i = 0; i < count; ++i) {
    float* to = op.out + ((row + i / heads) * op.heads + first_head + i % heads) * size;
    const float scale = pages.value_scale / queries[i].mass;
    for (int d = 0; d < size; ++d) to[d] = out[i * width + d] * scale;
  }
}

template <class T>
void paged_attention(ThreadPool& pool, const Attention& op, int rows) {
  // All keys first: a sequence may read a shared page that another fills in this very step.
  store_pages<T>(pool, op, rows);

  int* starts = static_cast<int*>(scratch(Scratch::shared, (rows + 1) * sizeof(int)));
  const int most = std::max(1, kTaskQueries / op.group);
  int runs = 0;
  for (int row = 0; row < rows; ++row)
    if (!row || op.seats[row] != op.seats[row - 1] || row - starts[runs - 1] == most)
      starts[runs++] = row;
  starts[runs] = rows;

  // Neighbouring tasks share a KV head, so that a common prefix is read from cache.
  pool.run(runs * op.kv_heads, [&](int task) {
    const int run = task % runs;
    attend<T>(op, starts[run], starts[run + 1] - starts[run], task / runs);
  });
}

void attention(ThreadPool& pool, const Attention& op, int rows) {
  switch (op.storage) {
    case Storage::f32:
      return paged_attention<float>(pool, op, rows);
    case Storage::e4m3:
      return paged_attention<E4m3>(pool, op, rows);
    case Storage::e5m2:
      return paged_attention<E5m2>(pool, op, rows);
    case Storage::u8:
      return paged_attention<Byte>(pool, op, rows);
    case Storage::u4:
      return paged_attention<LowNibble>(pool, op, rows);
    default:
      return paged_attention<Half>(pool, op, rows);
  }
}

}  // namespace
}  // namespace shardline
