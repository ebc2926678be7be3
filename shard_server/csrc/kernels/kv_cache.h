// The layout of the paged KV cache, and the code that reads each of its storage types.
//
// The cache is [blocks, KV heads, bytes]. With `width` as the head size padded to 16, one head's
// bytes in a block are
//   keys    [width, kKvBlockSize], so that one vector holds a dimension of several keys
//   values  [kKvBlockSize, width]
//   scales  float [keys | values, kKvBlockSize], for the integer types only
//
// In int4, the keys are the low nibbles and the values the high nibbles of the same bytes. Where
// there is an int16 dot product, int16 and int8 are paired: the two factors of a lane are adjacent,
// so the keys are [width / 2, kKvBlockSize, 2] and the values [kKvBlockSize / 2, width, 2].
//
// A latent cache has no values. A task makes them from the keys, one span at a time.
#pragma once

#include "fp8.h"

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
struct PairedByte {
  uint8_t bits;
};
struct PairedShort {
  int16_t bits;
};
INLINE F load(const Byte* p) { return to_float(from_u8(p)) - 127.5f; }
INLINE F load(const LowNibble* p) { return to_float(from_u8(p) & 15) - 7.5f; }
INLINE F load(const HighNibble* p) { return to_float(from_u8(p) >> 4) - 7.5f; }

template <class T, class... Types>
constexpr bool kOneOf = (std::is_same_v<T, Types> || ...);
// The number of codes of int8 or int4, or 0 for another type.
template <class T>
constexpr int kLevels = 256 * kOneOf<T, Byte, PairedByte> + 16 * kOneOf<T, LowNibble, HighNibble>;
template <class T>
constexpr bool kPaired = kOneOf<T, PairedByte, PairedShort>;
template <class T>
constexpr bool kFp8 = kOneOf<T, E4m3, E5m2>;

// The keys [first, end) of one KV head of one sequence.
struct KvRange {
  int slot, kv_head, first, end;
};

// A view of one KV head of one sequence, through its block table. T is the element type of the
// keys.
template <class T>
struct KvBlocks {
  using Key = T;
  using Value = std::conditional_t<std::is_same_v<T, LowNibble>, HighNibble, T>;
  static constexpr bool scaled = kLevels<T> || kPaired<T>;  // each key and value has a scale
  static constexpr bool kReadsCache = true;  // reads go to main memory, and need prefetching
  static constexpr int kPlanes = std::is_same_v<T, Value> ? 2 : 1;  // 1 if they share bytes

  char* base;
  const int32_t* table;
  size_t head_bytes, scales_offset, stride;
  int width;                             // the head size, padded
  float key_scale = 1, value_scale = 1;  // FP8 only: what to multiply load() by

  KvBlocks(const Attention& op, int slot, int kv_head) : width(round_up(op.head_size, 16)) {
    scales_offset = (op.latent ? 1 : kPlanes) * kKvBlockSize * width * sizeof(T);
    head_bytes = scales_offset + (scaled ? 8 * kKvBlockSize : 0);
    base = static_cast<char*>(op.kv_cache) + kv_head * head_bytes;
    table = op.block_tables + size_t(slot) * op.table_stride;
    stride = op.block_stride;
    if constexpr (kFp8<T>) {
      key_scale = T::kUnit * (op.kv_scales ? op.kv_scales[kv_head] : 1);
      value_scale = T::kUnit * (op.kv_scales ? op.kv_scales[op.kv_heads + kv_head] : 1);
    }
  }
  char* block(int position) const { return base + table[position / kKvBlockSize] * stride; }
  T* key(int position) const {
    return reinterpret_cast<T*>(block(position)) + position % kKvBlockSize * (1 + kPaired<T>);
  }
  Value* value(int position) const {
    const int second = kPaired<T> && position % 2;
    return reinterpret_cast<Value*>(block(position)) +
           ((kPlanes - 1) * kKvBlockSize + position % kKvBlockSize - second) * width + second;
  }
  // The scale of an integer key. The scale of its value is kKvBlockSize floats further on.
  float* scale(int position) const {
    return reinterpret_cast<float*>(block(position) + scales_offset) + position % kKvBlockSize;
  }
};

// Transposes four rows of four, and applies `change` to each new row.
template <class T>
INLINE void transpose_4x4(const T* from, size_t from_stride, T* to, size_t to_stride, auto change) {
  typedef T Row __attribute__((vector_size(4 * sizeof(T))));
  Row pairs[4];
  UNROLL for (int i = 0; i < 4; i += 2) {
    const Row a = read<Row>(from + i * from_stride), b = read<Row>(from + (i + 1) * from_stride);
    pairs[i] = __builtin_shufflevector(a, b, 0, 4, 2, 6);
    pairs[i + 1] = __builtin_shufflevector(a, b, 1, 5, 3, 7);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    write(to + i * to_stride, change(__builtin_shufflevector(pairs[i], pairs[i + 2], 0, 1, 4, 5)));
    write(to + (i + 2) * to_stride,
          change(__builtin_shufflevector(pairs[i], pairs[i + 2], 2, 3, 6, 7)));
  }
}

// Lays the last `latent` dimensions of a block of paired keys out as its values. Two dimensions of
// two tokens are adjacent in both layouts, with the middle two swapped.
template <class T>
void values_of_keys(const T* keys, int width, int latent, T* values) {
  using Four = std::conditional_t<sizeof(T) == 2, uint64_t, uint32_t>;
  constexpr int kBits = 8 * sizeof(T), kTokenPairs = kKvBlockSize / 2;
  const auto swap_middle = [](auto x) {
    const auto difference = (x ^ x >> kBits) & ((Four{1} << kBits) - 1) << kBits;
    return x ^ difference ^ difference << kBits;
  };
  const Four* from = reinterpret_cast<const Four*>(keys + (width - latent) * kKvBlockSize);
  for (int d = 0; d < latent / 2; d += 4)
    for (int pair = 0; pair < kTokenPairs; pair += 4)
      transpose_4x4(from + d * kTokenPairs + pair, kTokenPairs,
                    reinterpret_cast<Four*>(values) + pair * width / 2 + d, width / 2, swap_middle);
}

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
  FloatKvBlocks(const KvBlocks<T>& blocks, int first, int end, int latent, float* buffer)
      : data(buffer), first(first), width(blocks.width), scaled(blocks.scaled) {
    const int size = kKvBlockSize * width;
    for (int at = first; at < end; at += kKvBlockSize, buffer += block_floats(width)) {
      const T *keys = blocks.key(at),
              *next = blocks.key(at + kKvBlockSize < end ? at + kKvBlockSize : at);
      const auto* values = blocks.value(at);
      for (int i = 0; i < size; i += kLanes) {
        __builtin_prefetch(next + KvBlocks<T>::kPlanes * i);
        store(buffer + i, load(keys + i));
        if (!latent) store(buffer + size + i, load(values + i));
      }
      for (int d = 0; d < latent; d += 4)
        for (int token = 0; token < kKvBlockSize; token += 4)
          transpose_4x4(buffer + (width - latent + d) * kKvBlockSize + token, kKvBlockSize,
                        buffer + size + token * width + d, width, [](auto x) { return x; });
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

}  // namespace
}  // namespace shardline
