// The two FP8 types. Each is read by moving its bits into a half-precision number.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// load() gives the value over kUnit, which the caller folds into a scale that it has anyway.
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
  const Shorts half = signed_shorts(p) << 7 & 0xbf80;
  return from_half(&half);
}
INLINE F load(const E5m2* p) {
  const Shorts half = signed_shorts(p) << 8;
  return from_half(&half);
}

// Rounds to nearest even, and saturates.
template <class T>
INLINE I minifloat_codes(F x) {
  const F size = min(splat(T::kLargest), abs(x));
  const F binade = (F)((I)max(size, splat(T::kSmallestNormal)) & 0x7f800000);
  const F rounder = binade * float(1 << (23 - T::kMantissa));
  Half half[kLanes];
  store(half, ((size + rounder) - rounder) * (1 / T::kUnit));
  return (from_shorts(half) >> (10 - T::kMantissa) & 0x7f) | ((I)x >> 24 & 0x80);
}

}  // namespace
}  // namespace shardline
