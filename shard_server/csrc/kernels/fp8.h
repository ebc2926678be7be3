// Conversions for the two FP8 types. A value is read by shifting its bits into a float16, which the
// processor can convert.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// The shift does not correct the exponent bias, so load() gives the value divided by kUnit. The
// caller folds kUnit into a scale that it applies anyway.
struct E4m3 {
  uint8_t bits;
  static constexpr float kUnit = 256, kLargest = 448, kSmallestNormal = 0x1p-6f;
  static constexpr int kMantissa = 3;
};
struct E5m2 {
  uint8_t bits;
  static constexpr float kUnit = 1, kLargest = 57344, kSmallestNormal = 0x1p-14f;
  static constexpr int kMantissa = 2;
};

INLINE F load(const E4m3* p) {
  const U16 half = i8_to_i16(p) << 7 & 0xbf80;
  return from_half(&half);
}
INLINE F load(const E5m2* p) {
  const U16 half = i8_to_i16(p) << 8;
  return from_half(&half);
}

// Converts to FP8 codes, one in each lane. It rounds to nearest even, and saturates.
template <class T>
INLINE I fp8_codes(F x) {
  const F size = min(splat(T::kLargest), abs(x));
  const F binade = (F)((I)max(size, splat(T::kSmallestNormal)) & 0x7f800000);
  const F rounder = binade * float(1 << (23 - T::kMantissa));
  Half half[kLanes];
  store(half, ((size + rounder) - rounder) * (1 / T::kUnit));
  return (from_u16(half) >> (10 - T::kMantissa) & 0x7f) | ((I)x >> 24 & 0x80);
}

}  // namespace
}  // namespace shardline
