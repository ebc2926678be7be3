// attend_span for a paired cache. Queries and softmax weights are rounded to 16-bit integers, so
// the cache is multiplied as it is stored. x86 multiplies twice as many of those as of floats, and
// nothing needs converting. The sums of a span are exact.
#pragma once

#include "attention_span.h"

namespace shardline {
namespace {

constexpr int kSpanBlocks = kSpanSize / kKvBlockSize;
constexpr int kBlockPairs = kKvBlockSize / 2;
// What a span's softmax weights add up to. No sum of them times int16 values can overflow.
constexpr float kWeightSum = 32767;

INLINE I load_pairs(const PairedShort* p) { return read<I>(p); }
// Gives twice the value of each code, which is a whole number.
INLINE I load_pairs(const PairedByte* p) {
  const Pairs codes = pairs_from_u8(p);
  return (I)(codes + codes - 255);
}

// One span of a paired cache. While its tiles run, it prefetches the span that the thread will read
// next. That takes a line of each block in turn, as several streams read memory faster than one.
template <class T>
class IntegerSpan {
 public:
  const T *blocks[kSpanBlocks], *values[kSpanBlocks];
  alignas(64) float key_scales[kSpanSize];
  alignas(64) float value_scales[kSpanSize];
  const int width;

  // `buffer` gets the values of a latent cache.
  IntegerSpan(const Attention& op, KvRange span, KvRange next, int tiles, T* buffer)
      : width(round_up(op.head_size, 16)), bytes_per_turn_(tiles * kSpanBlocks * 64) {
    const KvBlocks<T> cache(op, span.slot, span.kv_head), ahead(op, next.slot, next.kv_head);
    constexpr float kUnit = std::is_same_v<T, PairedByte> ? 0.5f : 1;
    for (int j = 0; j < round_up(span.end - span.first, kKvBlockSize); j += kLanes) {
      const float* scales = cache.scale(span.first + j);
      store(key_scales + j, load(scales) * kUnit);
      // Past the end is garbage, and a weight of zero would not hide a NaN.
      const I written = lane_index() + j < span.end - span.first;
      store(value_scales + j, written ? load(scales + kKvBlockSize) * kUnit : F{});
    }
    for (int i = 0; i < kSpanBlocks; ++i) {
      blocks[i] = reinterpret_cast<const T*>(
          cache.block(std::min(span.first + i * kKvBlockSize, span.end - 1)));
      values[i] = op.latent ? buffer + i * kKvBlockSize * width : blocks[i] + kKvBlockSize * width;
      if (op.latent && span.first + i * kKvBlockSize < span.end)
        values_of_keys(blocks[i], width, op.latent, buffer + i * kKvBlockSize * width);
      upcoming_[i] = ahead.block(std::min(next.first + i * kKvBlockSize, next.end - 1));
    }
    bytes_left_ = cache.head_bytes;
  }
  ~IntegerSpan() {
    while (bytes_left_ > 0) take_turn();
  }

  // Tells the span that a tile has read so many bytes.
  INLINE void prefetch_for(int bytes) {
    for (bytes_read_ += bytes; bytes_read_ >= bytes_per_turn_; bytes_read_ -= bytes_per_turn_)
      if (bytes_left_ > 0) take_turn();
  }

 private:
  INLINE void take_turn() {
    UNROLL for (const char* block : upcoming_) __builtin_prefetch(block + offset_);
    offset_ += 64, bytes_left_ -= 64;
  }

  const char* upcoming_[kSpanBlocks];
  const int bytes_per_turn_;
  int bytes_read_ = 0, offset_ = 0, bytes_left_;
};

// A tile's width in vectors: 4 if that leaves registers for the operands, or else 2.
constexpr int integer_tile_vectors(int rows) { return rows * 5 + 2 <= kRegisters ? 4 : 2; }

// sums[r][v] += dot(a[r], the lanes of b[v]), for 16 values of a[r].
template <int Rows, int Vectors, class T>
INLINE void integer_tile(I (&sums)[Rows][Vectors], const int16_t* a, size_t a_stride,
                         const T* const (&b)[Vectors], size_t b_stride) {
  UNROLL for (size_t pair = 0; pair < kBlockPairs; ++pair) {
    I right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load_pairs(b[v] + pair * b_stride);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const I left = I{} + read<int32_t>(a + r * a_stride + 2 * pair);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_int16(sums[r][v], right[v], left);
    }
  }
}

template <int Rows, class T>
OUTLINE void score_span(IntegerSpan<T>& span, const Query* queries, const int16_t* q, int count,
                        float (*scores)[kSpanSize]) {
  constexpr int kVectors = integer_tile_vectors(Rows);
  for (int j = 0; j < count; j += kVectors * kLanes) {
    I sums[Rows][kVectors] = {};
    for (int d = 0; d < span.width; d += 2 * kBlockPairs) {
      const T* keys[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        keys[v] = span.blocks[unsigned(j + v * kLanes) / kKvBlockSize] + d * kKvBlockSize +
                  v * kLanes % kKvBlockSize * 2;
      }
      span.prefetch_for(kVectors * kLanes * 2 * kBlockPairs * sizeof(T));
      integer_tile(sums, q + d, span.width, keys, 2 * kKvBlockSize);
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if (j + v * kLanes >= count) break;
      const F key_scales = load(span.key_scales + j + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        store(scores[r] + j + v * kLanes, to_float(sums[r][v]) * key_scales * queries[r].scale);
      }
    }
  }
}

// Multiplies the softmax weights by the values' scales, and rounds them to multiples of units[r].
template <int Rows>
OUTLINE void round_weights(float (*weights)[kSpanSize], const float* value_scales, int count,
                           int16_t (*rounded)[kSpanSize], float* units) {
  F sums[Rows] = {};
  for (int j = 0; j < count; j += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F scaled = load(weights[r] + j) * load(value_scales + j);
      store(weights[r] + j, scaled);
      sums[r] += scaled;
    }
  }
  F inverses[Rows], rounded_sums[Rows] = {};
  UNROLL for (int r = 0; r < Rows; ++r) {
    units[r] = sum_lanes(sums[r]);
    inverses[r] = splat(kWeightSum / std::max(units[r], 1e-33f));
  }
  for (int j = 0; j < count; j += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F shifted = fmadd(load(weights[r] + j), inverses[r], splat(kRounder));
      write(rounded[r] + j, __builtin_convertvector((U)shifted, U16));
      rounded_sums[r] += shifted - kRounder;
    }
  }
  // Equal weights all round the same way, so the unit comes from their sum after rounding.
  UNROLL for (int r = 0; r < Rows; ++r) units[r] /= std::max(1.f, sum_lanes(rounded_sums[r]));
}

// out = out * rescale + weights @ values * units, for Vectors vectors of columns from `column`.
template <int Rows, int Vectors, class T>
OUTLINE void accumulate_values(IntegerSpan<T>& span, const int16_t (*weights)[kSpanSize],
                               const float* units, const float* rescale, int count, int column,
                               float* out) {
  I sums[Rows][Vectors] = {};
  for (unsigned j = 0; j < unsigned(count); j += kKvBlockSize) {
    const T* values[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      values[v] = span.values[j / kKvBlockSize] + 2 * column + 2 * v * kLanes;
    }
    span.prefetch_for(Vectors * kLanes * kKvBlockSize * sizeof(T));
    integer_tile(sums, weights[0] + j, kSpanSize, values, 2 * span.width);
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* at = out + r * span.width + column + v * kLanes;
      store(at, fmadd(to_float(sums[r][v]), splat(units[r]), load(at) * rescale[r]));
    }
  }
}

template <int Rows, class T>
void attend_span(const Attention& op, IntegerSpan<T>& span, Query* queries, const int16_t* q,
                 float* out, int first) {
  constexpr int kVectors = integer_tile_vectors(Rows);
  const int visible = keys_in_span(queries[Rows - 1], first);
  if (visible <= 0) return;
  const int count = round_up(visible, kKvBlockSize);
  alignas(64) float scores[Rows][kSpanSize];
  alignas(64) int16_t weights[Rows][kSpanSize];
  float rescale[round_up(Rows, kLanes)] = {}, units[Rows];
  score_span<Rows>(span, queries, q, count, scores);
  softmax_step<Rows>(op, queries, scores, first, count, rescale);
  round_weights<Rows>(scores, span.value_scales, count, weights, units);
  const int columns = round_up(op.value_size(), 16);
  int column = 0;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
    accumulate_values<Rows, kVectors>(span, weights, units, rescale, count, column, out);
  for (; column < columns; column += kLanes)
    accumulate_values<Rows, 1>(span, weights, units, rescale, count, column, out);
}

}  // namespace
}  // namespace shardline
