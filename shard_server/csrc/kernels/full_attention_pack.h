// Lays queries, keys and values out for full_attention.h, as floats or as int16.
//
// Either way they become 32-bit words: one float, or the two int16 that a lane of a dot product
// takes. Every scale here is found lane by lane, with no sum across a vector.
#pragma once

#include <utility>

#include "kv_store.h"

namespace shardline {
namespace {

constexpr int kFullBlock = 64;  // keys in one step of the online softmax
// The greatest softmax weight of a block as int16, and the limit on the 1-norm of a column of its
// values. Their product is under 2^31, so no weighted sum can overflow.
constexpr float kTopWeight = 16383, kValueNorm = 131000;
// A floor for scales, above the range where squares underflow.
constexpr float kLeastScale = 1e-18f;

template <int From, size_t... Lane>
INLINE F interleave(F a, F b, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(a, b, (From + Lane / 2 + Lane % 2 * kLanes)...);
}

INLINE void transpose(F (&x)[kLanes]) {
  constexpr auto kEach = std::make_index_sequence<kLanes>{};
  UNROLL for (int step = 1; step < kLanes; step *= 2) {
    F next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(x[i], x[i + kLanes / 2], kEach);
      next[2 * i + 1] = interleave<kLanes / 2>(x[i], x[i + kLanes / 2], kEach);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) x[i] = next[i];
  }
}

// Joins two vectors of integers, each of which has had kRounder added.
INLINE F int16_pairs(F low, F high) { return (F)(((U)low & 0xffff) | (U)high << 16); }
INLINE F int16_pairs(F low, F high, F factor) {
  return int16_pairs(fmadd(low, factor, splat(kRounder)), fmadd(high, factor, splat(kRounder)));
}

template <bool Int16>
constexpr int words_for(int values) {
  return Int16 ? ceil_div(values, 2) : values;
}

// Loads a vector of a head, and prefetches the same one `ahead` floats on. Rows are too far apart
// for the processor to foresee.
INLINE F load_head(const float* from, int count, size_t ahead) {
  __builtin_prefetch(from + ahead, 0, 2);
  return load_n(from, count);
}

// Writes the first kLanes of `count` queries or keys as [word, row], and gives their scales. Lanes
// past the last row repeat it. `columns` is workspace for `size` vectors, rounded up to kLanes.
template <bool Int16>
OUTLINE F pack_across(const float* from, size_t stride, size_t ahead, int count, int size,
                      F* columns, float* to, int to_stride) {
  for (int d = 0; d < size; d += kLanes) {
    const float* row = from + d;
    _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; row += ++i < count ? stride : 0) {
      columns[d + i] = load_head(row, size - d, ahead);
    }
  }
  F squares{}, maxima{};
  for (int d = 0; d < size; d += kLanes) {
    F square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = columns[d + i];
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      columns[d + i] = square[i];
      squares = fmadd(square[i], square[i], squares), maxima = max(maxima, abs(square[i]));
    }
  }
  if constexpr (!Int16) {
    for (int d = 0; d < size; ++d) store(to + d * to_stride, columns[d]);
    return splat(1);
  }
  // `max` gives its second operand if that is NaN, and the scale then spoils the scores.
  const F scales = max(maxima * (1.f / INT16_MAX) + kLeastScale, sqrt(squares) * (1 / kInt16Norm));
  const F inverses = 1.f / scales;
  for (int d = 0; d < size; d += 2)
    store(to + d / 2 * to_stride, int16_pairs(columns[d], columns[d + 1], inverses));
  return scales;
}

// Up to kFullBlock keys and values of one head.
template <bool Int16>
struct FullBlock {
  int count, padded_count, width;  // `width` is the padded head size
  float *keys, *key_scales;        // [word of the head, padded_count], [padded_count]
  float *values, *value_scales;    // [word of the keys, width], [width]

  FullBlock(float* memory, int count, int size)
      : count(count),
        padded_count(round_up(count, 16)),
        width(round_up(size, 16)),
        keys(memory),
        key_scales(keys + words_for<Int16>(size) * padded_count),
        values(key_scales + padded_count),
        value_scales(values + words_for<Int16>(count) * width) {}

  static size_t words(int count, int size) {
    if (!count) return 0;
    return (words_for<Int16>(size) + 1) * round_up(count, 16) +
           (words_for<Int16>(count) + 1) * round_up(size, 16);
  }

  // It prefetches the next head. `columns` is as in pack_across.
  void pack(const float* key, const float* value, size_t stride, int size, F* columns) const {
    for (int j = 0; j < padded_count; j += kLanes) {
      const int row = std::min(j, count - 1);
      store(key_scales + j, pack_across<Int16>(key + row * stride, stride, size, count - row, size,
                                               columns, keys + j, padded_count));
    }
    for (int d = 0; d < width; d += kLanes) {
      F rows[kFullBlock + 1], sums{}, maxima{};
      for (int j = 0; j < count; ++j) {
        rows[j] = load_head(value + j * stride + d, size - d, size);
        sums += abs(rows[j]), maxima = max(maxima, abs(rows[j]));
      }
      rows[count] = F{};
      const F scales = max(maxima * (1.f / INT16_MAX) + kLeastScale, sums * (1 / kValueNorm));
      const F inverses = 1.f / scales;
      store(value_scales + d, scales);
      for (int j = 0; j < words_for<Int16>(count); ++j)
        store(values + j * width + d,
              Int16 ? int16_pairs(rows[2 * j], rows[2 * j + 1], inverses) : rows[j]);
    }
  }
};

}  // namespace
}  // namespace shardline
