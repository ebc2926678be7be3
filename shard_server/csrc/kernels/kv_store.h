// Writes a row's key and value to the KV cache, in each of its storage types.
#pragma once

#include "kv_cache.h"
#include "qkv.h"

namespace shardline {
namespace {

// The limit on the 2-norm of a query or a key as int16. Its square is under 2^31, so by
// Cauchy-Schwarz their dot product cannot overflow.
constexpr float kInt16Norm = 46300;

// The largest magnitude, but more than zero. It is NaN if a value is not finite.
INLINE float absmax_of(const float* x, int size) {
  F maxima{}, nan_if_not_finite{};
  for (int i = 0; i < size; i += kLanes) {
    maxima = max(maxima, abs(load_n(x + i, size - i)));
    nan_if_not_finite += load_n(x + i, size - i) * 0.f;
  }
  return std::max(max_lanes(maxima), 1e-30f) + sum_lanes(nan_if_not_finite);
}

// The scale of a query or a key as int16.
INLINE float norm_scale_of(const float* x, int size) {
  const float absmax = absmax_of(x, size), inverse = 1 / absmax;
  F squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F value = load_n(x + i, size - i) * inverse;
    squares = fmadd(value, value, squares);
  }
  return absmax * std::max(std::sqrt(sum_lanes(squares)) * (1 / kInt16Norm), 1.f / INT16_MAX);
}

INLINE U16 to_int16(F x, float inverse_scale) {
  return __builtin_convertvector((U)fmadd(x, splat(inverse_scale), splat(kRounder)), U16);
}

// Converts a key or a value x [size] to T, and writes it to the cache from `to`. An integer type
// finds and returns its scale; FP8 uses the given one.
template <bool IsKey, class T>
INLINE float store_head(const float* x, int size, float scale, T* to) {
  if constexpr (kLevels<T> > 0) scale = absmax_of(x, size) * (2.f / kLevels<T>);
  if constexpr (std::is_same_v<T, PairedShort>)
    scale = IsKey ? norm_scale_of(x, size) : absmax_of(x, size) * (1.f / INT16_MAX);
  for (int i = 0; i < size; i += kLanes) {
    const F value = load_n(x + i, size - i);
    T lanes[kLanes];
    if constexpr (kLevels<T> > 0) {
      constexpr float kTop = kLevels<T> - 1;
      to_u8(lanes, (I)(clamp(value / scale + kTop / 2, 0, kTop) + kRounder));
    } else if constexpr (std::is_same_v<T, PairedShort>) {
      write(lanes, to_int16(value, 1 / scale));
    } else if constexpr (kFp8<T>) {
      to_u8(lanes, fp8_codes<T>(value / (scale / T::kUnit)));
    } else {
      store(lanes, value);
    }
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const int second = kPaired<T> && lane % 2;
      T& element = IsKey ? to[(i + lane - second) * kKvBlockSize + second]
                         : to[(i + lane) * (1 + kPaired<T>)];
      if constexpr (std::is_same_v<T, LowNibble>)
        element.bits = (element.bits & 0xf0) | (lanes[lane].bits & 15);
      else if constexpr (std::is_same_v<T, HighNibble>)
        element.bits = (element.bits & 15) | lanes[lane].bits << 4;
      else
        element = lanes[lane];
    }
  }
  return scale;
}

// Stores one head of some rows. It first applies the fused RoPE to their keys, in place. One thread
// must write all of a block's new tokens, because in int4 they share bytes.
template <class T>
OUTLINE void store_kv(const Attention& op, size_t first_row, int rows, int kv_head) {
  const KvBlocks<T> blocks(op, op.slots[first_row], kv_head);
  for (size_t row = first_row; row < first_row + rows; ++row) {
    const int size = op.head_size, at = op.positions[row];
    float* key = op.qkv + row * op.stride + (op.heads + kv_head) * size;
    const float* value = key + op.kv_heads * size;
    if (op.rope) rope_head(*op.rope, row, key);
    const float key_scale = store_head<true>(key, size, blocks.key_scale, blocks.key(at));
    const float value_scale =
        op.latent ? key_scale
                  : store_head<false>(value, size, blocks.value_scale, blocks.value(at));
    if constexpr (KvBlocks<T>::scaled) {
      blocks.scale(at)[0] = key_scale;
      blocks.scale(at)[kKvBlockSize] = value_scale;
    }
  }
}

}  // namespace
}  // namespace shardline
