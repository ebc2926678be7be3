// The layout of the paged KV cache, and the code that writes and reads each of its storage types.
//
// The cache is [blocks, KV heads, bytes]. With `width` as the head size padded to 16, one head's
// bytes in a block are
//   keys    [width, kKvBlockSize], so that one vector holds a dimension of several keys
//   values  [kKvBlockSize, width]
//   scales  float [keys | values, kKvBlockSize], for int8 and int4 only
//
// In int4, the keys are the low nibbles and the values the high nibbles of the same bytes.
#pragma once

#include "fp8.h"
#include "qkv.h"

namespace shardline {
namespace {

// Element types of the integer caches. The codes stand for evenly spaced values, symmetric around
// zero.
struct Byte {
  uint8_t bits;
};
struct LowNibble {
  uint8_t bits;
};
struct HighNibble {
  uint8_t bits;
};
INLINE F load(const Byte* p) { return to_float(from_u8(p)) - 127.5f; }
INLINE F load(const LowNibble* p) { return to_float(from_u8(p) & 15) - 7.5f; }
INLINE F load(const HighNibble* p) { return to_float(from_u8(p) >> 4) - 7.5f; }

// The number of codes of an integer type, or 0 for a float type.
template <class T>
constexpr int kLevels = std::is_same_v<T, Byte>                                         ? 256
                        : std::is_same_v<T, LowNibble> || std::is_same_v<T, HighNibble> ? 16
                                                                                        : 0;
template <class T>
constexpr bool kFp8 = std::is_same_v<T, E4m3> || std::is_same_v<T, E5m2>;

// A view of one KV head of one sequence, through its block table. T is the element type of the
// keys.
template <class T>
struct KvBlocks {
  using Key = T;
  using Value = std::conditional_t<std::is_same_v<T, LowNibble>, HighNibble, T>;
  static constexpr bool scaled = kLevels<T> > 0;  // whether each key and value has a scale
  static constexpr bool kReadsCache = true;       // reads go to main memory, and need prefetching
  static constexpr int kPlanes = std::is_same_v<T, Value> ? 2 : 1;  // 1 if they share bytes

  char* base;
  const int32_t* table;
  size_t stride;
  int width;                             // the head size, padded
  float key_scale = 1, value_scale = 1;  // FP8 only: what to multiply load() by

  KvBlocks(const Attention& op, int slot, int kv_head) : width(round_up(op.head_size, 16)) {
    const size_t head_bytes = kKvBlockSize * (kPlanes * width * sizeof(T) + (kLevels<T> ? 8 : 0));
    base = static_cast<char*>(op.kv_cache) + kv_head * head_bytes;
    table = op.block_tables + size_t(slot) * op.table_stride;
    stride = op.kv_heads * head_bytes;
    if constexpr (kFp8<T>) {
      key_scale = T::kUnit * (op.kv_scales ? op.kv_scales[kv_head] : 1);
      value_scale = T::kUnit * (op.kv_scales ? op.kv_scales[op.kv_heads + kv_head] : 1);
    }
  }
  char* block(int position) const { return base + table[position / kKvBlockSize] * stride; }
  T* key(int position) const {
    return reinterpret_cast<T*>(block(position)) + position % kKvBlockSize;
  }
  Value* value(int position) const {
    return reinterpret_cast<Value*>(block(position)) +
           ((kPlanes - 1) * kKvBlockSize + position % kKvBlockSize) * width;
  }
  // The scale of an integer key. The scale of its value is kKvBlockSize floats further on.
  float* scale(int position) const {
    return reinterpret_cast<float*>(block(position) + kPlanes * kKvBlockSize * width) +
           position % kKvBlockSize;
  }
};

// A copy of a few KV blocks as floats, with the accessors of KvBlocks. When many queries read the
// same keys, it is cheaper to convert them once.
struct FloatKvBlocks {
  using Key = float;
  using Value = float;
  static constexpr bool kReadsCache = false;

  float* data;
  int first, width;
  bool scaled;

  static size_t block_floats(int width) { return 2 * kKvBlockSize * (width + 1); }

  template <class T>
  FloatKvBlocks(const KvBlocks<T>& blocks, int first, int end, float* buffer)
      : data(buffer), first(first), width(blocks.width), scaled(blocks.scaled) {
    const int size = kKvBlockSize * width;
    for (int at = first; at < end; at += kKvBlockSize, buffer += block_floats(width)) {
      const T *keys = blocks.key(at),
              *next = blocks.key(at + kKvBlockSize < end ? at + kKvBlockSize : at);
      const auto* values = blocks.value(at);
      for (int i = 0; i < size; i += kLanes) {
        __builtin_prefetch(next + KvBlocks<T>::kPlanes * i);
        store(buffer + i, load(keys + i));
        store(buffer + size + i, load(values + i));
      }
      if (scaled) std::copy_n(blocks.scale(at), 2 * kKvBlockSize, buffer + 2 * size);
    }
  }
  const float* key(int position) const {
    return data + (position - first) / kKvBlockSize * block_floats(width) + position % kKvBlockSize;
  }
  // `position` must be the first of a block.
  const float* value(int position) const { return key(position) + kKvBlockSize * width; }
  const float* scale(int position) const { return key(position) + 2 * kKvBlockSize * width; }
};

// Converts x [size] to T, and writes it to every `stride`th element from `to`. An integer type
// finds and returns its scale; FP8 uses the given one.
template <class T>
INLINE float store_head(const float* x, int size, float scale, T* to, size_t stride) {
  if constexpr (kLevels<T> > 0) {
    F maxima{}, nan_if_not_finite{};
    for (int i = 0; i < size; i += kLanes) {
      maxima = max(maxima, abs(load_n(x + i, size - i)));
      nan_if_not_finite += load_n(x + i, size - i) * 0.f;
    }
    scale =
        (std::max(max_lanes(maxima), 1e-30f) + sum_lanes(nan_if_not_finite)) * (2.f / kLevels<T>);
  }
  for (int i = 0; i < size; i += kLanes, to += kLanes * stride) {
    const F value = load_n(x + i, size - i);
    T lanes[kLanes];
    if constexpr (kLevels<T> > 0) {
      constexpr float kTop = kLevels<T> - 1;
      to_u8(lanes, (I)(clamp(value / scale + kTop / 2, 0, kTop) + kRounder));
    } else if constexpr (kFp8<T>) {
      to_u8(lanes, fp8_codes<T>(value / (scale / T::kUnit)));
    } else {
      store(lanes, value);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      T& element = to[lane * stride];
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

template <class T>
void store_kv(const Attention& op, size_t row, int kv_head) {
  const KvBlocks<T> blocks(op, op.slots[row], kv_head);
  const int size = op.head_size, at = op.positions[row];
  const float* key = op.qkv + (row * (op.heads + 2 * op.kv_heads) + op.heads + kv_head) * size;
  const float* value = key + op.kv_heads * size;
  const float key_scale = store_head(key, size, blocks.key_scale, blocks.key(at), kKvBlockSize);
  const float value_scale = store_head(value, size, blocks.value_scale, blocks.value(at), 1);
  if constexpr (kLevels<T> > 0) {
    blocks.scale(at)[0] = key_scale;
    blocks.scale(at)[kKvBlockSize] = value_scale;
  }
}

// Applies the fused RoPE, and stores every row's key and value. One thread writes all of a block's
// new tokens, because in int4 they share bytes.
template <class T>
void store_all_kv(ThreadPool& pool, const Attention& op, int rows) {
  const auto starts_block = [&](int row) {
    return !row || op.slots[row] != op.slots[row - 1] || op.positions[row] % kKvBlockSize == 0;
  };
  for_rows(pool, rows, 4 * op.kv_heads * op.head_size, [&](int first) {
    if (!starts_block(first)) return;
    for (int row = first; row == first || (row < rows && !starts_block(row)); ++row) {
      if (op.rope) rope_row(*op.rope, row);
      for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) store_kv<T>(op, row, kv_head);
    }
  });
}

}  // namespace
}  // namespace shardline
