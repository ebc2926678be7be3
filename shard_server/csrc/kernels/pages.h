// The KV cache, in each of its types.
//
// One KV head's part of a page is its keys [padded head size, kPageTokens], then its values
// transposed to that. At 4 bits the two lie in the low and the high halves of the same bytes. The
// integer types end with a float scale for each key, and one for each value.
#pragma once

#include "heads.h"
#include "minifloat.h"

namespace shardline {
namespace {

// Integer codes stand for evenly spaced values around zero.
struct Byte {
  uint8_t bits;
};
struct LowNibble {
  uint8_t bits;
};
struct HighNibble {
  uint8_t bits;
};
INLINE F load(const Byte* p) { return to_float(from_bytes(p)) - 127.5f; }
INLINE F load(const LowNibble* p) { return to_float(from_bytes(p) & 15) - 7.5f; }
INLINE F load(const HighNibble* p) { return to_float(from_bytes(p) >> 4) - 7.5f; }

template <class T>
constexpr int kLevels = std::is_same_v<T, Byte>                                         ? 256
                        : std::is_same_v<T, LowNibble> || std::is_same_v<T, HighNibble> ? 16
                                                                                        : 0;
template <class T>
constexpr bool kFp8 = std::is_same_v<T, E4m3> || std::is_same_v<T, E5m2>;

// One sequence's pages of one KV head. T is the type of its keys.
template <class T>
struct Pages {
  using Key = T;
  using Value = std::conditional_t<std::is_same_v<T, LowNibble>, HighNibble, T>;
  static constexpr bool scaled = kLevels<T> > 0, kCold = true;
  static constexpr int kPlanes = std::is_same_v<T, Value> ? 2 : 1;

  char* base;
  const int32_t* table;
  size_t stride;
  int width;                             // the head size, padded
  float key_scale = 1, value_scale = 1;  // what load() must be multiplied by, in FP8

  Pages(const Attention& op, int slot, int kv_head) : width(round_up(op.head_size, 16)) {
    const size_t own = kPageTokens * (kPlanes * width * sizeof(T) + (kLevels<T> ? 8 : 0));
    base = static_cast<char*>(op.pages) + kv_head * own;
    table = op.block_tables + size_t(slot) * op.table_stride;
    stride = op.kv_heads * own;
    if constexpr (kFp8<T>) {
      key_scale = T::kUnit * (op.kv_scales ? op.kv_scales[kv_head] : 1);
      value_scale = T::kUnit * (op.kv_scales ? op.kv_scales[op.kv_heads + kv_head] : 1);
    }
  }
  char* page(int position) const { return base + table[position / kPageTokens] * stride; }
  T* key(int position) const {
    return reinterpret_cast<T*>(page(position)) + position % kPageTokens;
  }
  Value* value(int position) const {
    return reinterpret_cast<Value*>(page(position)) +
           ((kPlanes - 1) * kPageTokens + position % kPageTokens) * width;
  }
  // Of an integer key; its value's is kPageTokens on.
  float* scale(int position) const {
    return reinterpret_cast<float*>(page(position) + kPlanes * kPageTokens * width) +
           position % kPageTokens;
  }
};

// Some pages of any type as floats, converted once for many queries.
struct WidePages {
  using Key = float;
  using Value = float;
  static constexpr bool kCold = false;

  float* data;
  int first, width;
  bool scaled;

  static size_t page_floats(int width) { return 2 * kPageTokens * (width + 1); }

  template <class T>
  WidePages(const Pages<T>& pages, int first, int end, float* room)
      : data(room), first(first), width(pages.width), scaled(pages.scaled) {
    const int size = kPageTokens * width;
    for (int at = first; at < end; at += kPageTokens, room += page_floats(width)) {
      const T *keys = pages.key(at),
              *next = pages.key(at + kPageTokens < end ? at + kPageTokens : at);
      const auto* values = pages.value(at);
      for (int i = 0; i < size; i += kLanes) {
        __builtin_prefetch(next + Pages<T>::kPlanes * i);
        store(room + i, load(keys + i));
        store(room + size + i, load(values + i));
      }
      if (scaled) std::copy_n(pages.scale(at), 2 * kPageTokens, room + 2 * size);
    }
  }
  const float* key(int position) const {
    return data + (position - first) / kPageTokens * page_floats(width) + position % kPageTokens;
  }
  // Of a page's first token.
  const float* value(int position) const { return key(position) + kPageTokens * width; }
  const float* scale(int position) const { return key(position) + 2 * kPageTokens * width; }
};

// Writes x [size] to every `step`th place from `to`, and gives the scale that it used.
template <class T>
INLINE float store_head(const float* x, int size, float scale, T* to, size_t step) {
  if constexpr (kLevels<T> > 0) {
    F peaks{}, poison{};
    for (int i = 0; i < size; i += kLanes) {
      peaks = max(peaks, abs(load_some(x + i, size - i)));
      poison += load_some(x + i, size - i) * 0.f;
    }
    scale = (std::max(max_lanes(peaks), 1e-30f) + sum_lanes(poison)) * (2.f / kLevels<T>);
  }
  for (int i = 0; i < size; i += kLanes, to += kLanes * step) {
    const F value = load_some(x + i, size - i);
    T lanes[kLanes];
    if constexpr (kLevels<T> > 0) {
      constexpr float kTop = kLevels<T> - 1;
      to_bytes(lanes, (I)(clamp(value / scale + kTop / 2, 0, kTop) + kRounder));
    } else if constexpr (kFp8<T>) {
      to_bytes(lanes, minifloat_codes<T>(value / (scale / T::kUnit)));
    } else {
      store(lanes, value);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      T& place = to[lane * step];
      if constexpr (std::is_same_v<T, LowNibble>)
        place.bits = (place.bits & 0xf0) | (lanes[lane].bits & 15);
      else if constexpr (std::is_same_v<T, HighNibble>)
        place.bits = (place.bits & 15) | lanes[lane].bits << 4;
      else
        place = lanes[lane];
    }
  }
  return scale;
}

template <class T>
void store_kv(const Attention& op, size_t row, int kv_head) {
  const Pages<T> pages(op, op.slots[row], kv_head);
  const int size = op.head_size, at = op.positions[row];
  const float* key = op.qkv + (row * (op.heads + 2 * op.kv_heads) + op.heads + kv_head) * size;
  const float* value = key + op.kv_heads * size;
  const float key_scale = store_head(key, size, pages.key_scale, pages.key(at), kPageTokens);
  const float value_scale = store_head(value, size, pages.value_scale, pages.value(at), 1);
  if constexpr (kLevels<T> > 0) {
    pages.scale(at)[0] = key_scale;
    pages.scale(at)[kPageTokens] = value_scale;
  }
}

// One thread writes all of a page, as at 4 bits its tokens share bytes.
template <class T>
void store_pages(ThreadPool& pool, const Attention& op, int rows) {
  const auto opens = [&](int row) {
    return !row || op.slots[row] != op.slots[row - 1] || op.positions[row] % kPageTokens == 0;
  };
  for_rows(pool, rows, 4 * op.kv_heads * op.head_size, [&](int first) {
    if (!opens(first)) return;
    for (int row = first; row == first || (row < rows && !opens(row)); ++row) {
      if (op.rope) rope_row(*op.rope, row);
      for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) store_kv<T>(op, row, kv_head);
    }
  });
}

}  // namespace
}  // namespace shardline
