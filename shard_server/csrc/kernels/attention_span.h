// The inner step of flash attention: a few queries of one KV head attend to one span of keys. It
// computes the scores, updates the online softmax, and accumulates the weighted values.
//
// `Blocks` is KvBlocks or FloatKvBlocks. The span is the `count` keys from position `first`.
#pragma once

#include "float_tile.h"
#include "kv_cache.h"

namespace shardline {
namespace {

constexpr int kSpanSize = 128;  // keys in one step of the online softmax
// Scores are multiplied by this, so that the softmax can use exp2, which is cheaper than exp.
constexpr float kLog2e = 1.44269504f;

// One head of one token, with the state of its online softmax.
struct Query {
  int position, window_start, last_key;  // it attends to the keys in [window_start, last_key]
  float running_max, exp_sum, slope;
  float scale;  // of its values as int16, for a paired cache
};

// How many keys a query sees from `first` to the end of that span. It may be negative.
INLINE int keys_in_span(const Query& query, int first) {
  return std::min(kSpanSize - first % kSpanSize, query.last_key + 1 - first);
}

// scores[r][j] = dot(q[r], key[first + j]) for j < count. The scores up to the end of the last tile
// are also written, and are garbage.
template <int Rows, class Blocks>
INLINE void score_span(const Blocks& blocks, const float* q, int head_size, int first, int count,
                       float (*scores)[kSpanSize]) {
  constexpr int kVectors = tile_vectors(Rows), kBlocks = ceil_div(kVectors * kLanes, kKvBlockSize);
  const int last = (count - 1) / kLanes * kLanes;
  for (int j = 0; j < count; j += kVectors * kLanes) {
    const typename Blocks::Key* keys[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = blocks.key(first + std::min(j + v * kLanes, last));
    }
    F sums[Rows][kVectors] = {};
    // Prefetch the next keys, or after the last keys the first values.
    const void* next[kBlocks];
    UNROLL for (int i = 0; i < kBlocks; ++i) {
      const int at = j + (kBlocks + i) * kKvBlockSize;
      next[i] = blocks.value(first + (i * kKvBlockSize < count ? i * kKvBlockSize : 0));
      if (at < count) next[i] = blocks.key(first + at);
    }
    float_tile(sums, q, blocks.width, keys, kKvBlockSize, head_size, [&](size_t k) PREFETCHES {
      constexpr size_t kBytes = sizeof(typename Blocks::Key) * kKvBlockSize;
      if constexpr (Blocks::kReadsCache)
        UNROLL for (const void* block : next) prefetch<kBytes>(block, k * kBytes);
    });
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores[r] + j + v * kLanes, sums[r][v]);
    }
  }
}

// Applies the soft cap, ALiBi, the sliding window and the causal mask to one query's scores.
OUTLINE void adjust_scores(const Query& query, float* scores, int first, int count, float cap) {
  if (cap)
    for (int j = 0; j < count; j += kLanes) store(scores + j, capped(load(scores + j), cap));
  if (query.slope)
    for (int j = 0; j < count; j += kLanes) {
      const F distance = to_float(lane_index() + (first + j - query.position));
      store(scores + j, fmadd(distance, splat(query.slope), load(scores + j)));
    }
  if (query.window_start > first)
    std::fill_n(scores, std::min(query.window_start - first, count), -kInfinity);
  const int visible = query.last_key + 1 - first;
  for (int j = std::max(visible, 0) / kLanes * kLanes; j < count; j += kLanes)
    store(scores + j, lane_index() + j < visible ? load(scores + j) : splat(-kInfinity));
}

// Replaces the scores by exp2(score - running max), and updates each query's running max and exp
// sum. rescale[r] gets the factor for the values accumulated so far. A span that is wholly masked
// changes nothing. The rows are interleaved, because each is one long dependency chain.
template <int Rows>
OUTLINE void online_softmax(Query* queries, float (*scores)[kSpanSize], int count, float* rescale) {
  F maxima[Rows], exp_sums[Rows] = {};
  UNROLL for (int r = 0; r < Rows; ++r) maxima[r] = splat(queries[r].running_max);
  for (int j = 0; j < count; j += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) maxima[r] = max(maxima[r], load(scores[r] + j));
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    const float running_max = max_lanes(maxima[r]);
    rescale[r] = queries[r].running_max - running_max, queries[r].running_max = running_max;
  }
  for (int r = 0; r < Rows; r += kLanes) store(rescale + r, exp2_below_zero(load(rescale + r)));
  for (int j = 0; j < count; j += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F weights = exp2_below_zero(load(scores[r] + j) - queries[r].running_max);
      store(scores[r] + j, weights);
      exp_sums[r] += weights;
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) queries[r].exp_sum =
      queries[r].exp_sum * rescale[r] + sum_lanes(exp_sums[r]);
}

// Turns a span's dot products into its softmax weights.
template <int Rows>
INLINE void softmax_step(const Attention& op, Query* queries, float (*scores)[kSpanSize], int first,
                         int count, float* rescale) {
  for (int r = 0; r < Rows; ++r)
    if (op.cap || op.slopes || queries[r].window_start > first ||
        queries[r].last_key + 1 < first + round_up(count, kLanes))
      adjust_scores(queries[r], scores[r], first, count, op.cap * kLog2e);
  online_softmax<Rows>(queries, scores, count, rescale);
}

// out = out * rescale + weights @ values, for Vectors vectors of columns from `column`.
template <int Rows, int Vectors, class Blocks>
INLINE void accumulate_values(const Blocks& blocks, const float (*weights)[kSpanSize],
                              const float* rescale, int first, int count, int column, float* out) {
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load(out + r * blocks.width + column + v * kLanes) * rescale[r];
    }
  }
  const int next_column =
      column + Vectors * kLanes < blocks.width ? column + Vectors * kLanes : column;
  for (int j = 0; j < count; j += kKvBlockSize) {
    const typename Blocks::Value* values[] = {blocks.value(first + j) + column};
    // Prefetch two blocks ahead. Past the last block, prefetch the next columns of the first ones.
    const int at = j + 2 * kKvBlockSize, wrapped = at - round_up(count, kKvBlockSize);
    const auto* next = at < count
                           ? blocks.value(first + at) + column
                           : blocks.value(first + (wrapped < count ? wrapped : 0)) + next_column;
    const int depth = std::min(kKvBlockSize, count - j);
    float_tile(sums, weights[0] + j, kSpanSize, values, blocks.width, depth,
               [&](size_t k) PREFETCHES {
                 if constexpr (Blocks::kReadsCache)
                   prefetch<sizeof *next * Vectors * kLanes>(next + k * blocks.width);
               });
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      store(out + r * blocks.width + column + v * kLanes, sums[r][v]);
    }
  }
}

// For an integer cache, multiplies the scores by the keys' scales (offset 0), or the softmax
// weights by the values' scales (offset kKvBlockSize).
template <int Rows, class Blocks>
INLINE void apply_scales(const Blocks& blocks, float (*scores)[kSpanSize], int first, int count,
                         int offset) {
  if (blocks.scaled)
    for (int j = 0; j < count; j += kLanes) {
      const F scales = load(blocks.scale(first + j) + offset);
      UNROLL for (int r = 0; r < Rows; ++r) store(scores[r] + j, load(scores[r] + j) * scales);
    }
}

// Adds the keys from `first` to the end of its span to `queries` and to `out` [Rows, width].
template <int Rows, class Blocks>
void attend_span(const Attention& op, const Blocks& blocks, Query* queries, const float* q,
                 float* out, int first) {
  const int head_size = op.head_size;
  constexpr int kVectors = tile_vectors(Rows);
  const int count = keys_in_span(queries[Rows - 1], first);
  if (count <= 0) return;
  alignas(64) float scores[Rows][kSpanSize];
  float rescale[round_up(Rows, kLanes)] = {};
  score_span<Rows>(blocks, q, head_size, first, count, scores);
  apply_scales<Rows>(blocks, scores, first, count, 0);
  softmax_step<Rows>(op, queries, scores, first, count, rescale);
  apply_scales<Rows>(blocks, scores, first, count, kKvBlockSize);
  const int columns = round_up(op.value_size(), 16);
  int column = 0;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
    accumulate_values<Rows, kVectors>(blocks, scores, rescale, first, count, column, out);
  for (; column < columns; column += kLanes)
    accumulate_values<Rows, 1>(blocks, scores, rescale, first, count, column, out);
}

}  // namespace
}  // namespace shardline
