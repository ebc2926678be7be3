// Vector loads, stores, reductions and math functions, written once for all instruction sets.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "../kernels.h"
#include "isa.h"

namespace shardline {
namespace {

// The outputs in a panel of packed weights: two vectors.
constexpr int kPanel = 2 * kLanes;
constexpr float kInfinity = __builtin_inff();

// Element types. They select the overload of load() and store() that converts to and from float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
// The bfloat16 values of two vectors, interleaved: one is in the low halves of the 32-bit lanes,
// and the other in the high halves.
struct BFloat16Pair {
  uint16_t bits;
};

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

INLINE F load(const float* p) { return read<F>(p); }
INLINE F load(const Half* p) { return from_half(p); }
INLINE F load(const BFloat16* p) { return (F)((U)from_u16(p) << 16); }
// Loads vector v of the consecutive vectors at p.
template <class T>
INLINE F load(const T* p, int v) {
  if constexpr (std::is_same_v<T, BFloat16Pair>)
    return (F)(v ? read<U>(p) & 0xffff0000u : read<U>(p) << 16);
  else
    return load(p + v * kLanes);
}
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
#if defined(ISA_AVX2)  // with a constant operand, the compiler would compare and then blend
INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
#elif defined(ISA_AVX512) && !defined(ISA_AVX512_EMULATED)
INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
#else
INLINE F max(F a, F b) { return a > b ? a : b; }
INLINE F min(F a, F b) { return a < b ? a : b; }
#endif
INLINE F sqrt(F x) {
#if defined(ISA_AVX512) && !defined(ISA_AVX512_EMULATED)  // GCC would take it apart
  return _mm512_sqrt_ps(x);
#else
  UNROLL for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}
INLINE F abs(F x) { return (F)((I)x & 0x7fffffff); }
// This keeps a NaN.
INLINE F clamp(F x, float low, float high) { return min(splat(high), max(splat(low), x)); }

INLINE void store(float* p, F x) { write(p, x); }
INLINE void store(BFloat16* p, F x) {
  const U nearest_even = (U)x + 0x7fff + ((U)x >> 16 & 1);
  write(p, __builtin_convertvector(x == x ? nearest_even >> 16 : U{} + 0x7fc0, U16));
}
INLINE void store(Half* p, F x) { to_half(p, clamp(x, -65504.f, 65504.f)); }

// These load and store min(count, kLanes) values, for the end of a row.
INLINE F load_n(const float* p, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(p);
  F x = splat(fill);
  for (int i = 0; i < count; ++i) x[i] = p[i];
  return x;
}
INLINE void store_n(float* p, F x, int count) {
  if (count >= kLanes) [[likely]]
    return store(p, x);
  for (int i = 0; i < count; ++i) p[i] = x[i];
}

INLINE I lane_index() {
  I index{};
  UNROLL for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index;
}

constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

// Combines the upper half of the lanes with the lower half, until four are left.
template <class V, class Fold>
INLINE auto fold_to_four(V x, Fold fold) {
  if constexpr (sizeof x == 64)
    return fold_to_four(fold(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                             __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15)),
                        fold);
  else if constexpr (sizeof x == 32)
    return fold(__builtin_shufflevector(x, x, 0, 1, 2, 3),
                __builtin_shufflevector(x, x, 4, 5, 6, 7));
  else
    return x;
}
template <class V, class Fold>
INLINE auto reduce(V x, Fold fold) {
  const auto four = fold_to_four(x, fold);
  const auto two = fold(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  return fold(two, __builtin_shufflevector(two, two, 1, 0, 3, 2))[0];
}
INLINE float sum_lanes(F x) { return reduce(x, kSum); }
INLINE float max_lanes(F x) { return reduce(x, kMax); }

// Adding this to a float under 2^22 rounds it to an integer, and leaves that in the low bits of the
// sum.
constexpr float kRounder = 0x1.8p23f;
INLINE F nearest(F x) { return (x + kRounder) - kRounder; }

// Accurate to 2 ulp. It is exactly 1 at 0, and exactly 0 below -87.
INLINE F exp(F x) {
  const F bounded = clamp(x, -87.f, 88.f);
  const F shifted = fmadd(bounded, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const F r = fmadd(n, splat(-1.42860677e-6f), fmadd(n, splat(-0.693145752f), bounded));
  F y = splat(1.f / 720);
  UNROLL for (float c : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) y = fmadd(y, r, splat(c));
  return x < -87.f ? F{} : y * (F)(((U)shifted + 127) << 23);
}

// 2^x for x <= 0, in half the operations of exp. It is accurate to 3e-7, exactly 1 at 0, and
// exactly 0 from -127 down.
INLINE F exp2_below_zero(F x) {
  x = max(splat(-127), x);
  const F shifted = x + (kRounder + 127), r = x - (shifted - (kRounder + 127));
  F y = splat(1.32647272e-3f);
  UNROLL for (float c : {9.67151266e-3f, 5.55073374e-2f, 0.240222421f, 0.693146978f, 1.f}) {
    y = fmadd(y, r, splat(c));
  }
  return y * (F)((U)shifted << 23);
}

INLINE F times_sigmoid(F x, F argument) { return x / (1.f + exp(-argument)); }

// cap * tanh(x / cap)
INLINE F capped(F x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1.f); }

// Calls body with min(count, Max) as a compile-time constant, so that a tile's loops unroll.
template <int Max, class Body>
INLINE void with_constant(int count, const Body& body) {
  if constexpr (Max > 1)
    if (count < Max) return with_constant<Max - 1>(count, body);
  body(std::integral_constant<int, Max>{});
}

// Calls body(row) for every row. `width` estimates the floats that a row touches. Rows are batched
// into tasks that are worth handing to another thread.
template <class Body>
void for_rows(ThreadPool& pool, int rows, int width, const Body& body) {
  const int task_rows = ceil_div(8192, width);
  pool.run(ceil_div(rows, task_rows), [&](int task) {
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row)
      body(size_t(row));
  });
}

}  // namespace
}  // namespace shardline
