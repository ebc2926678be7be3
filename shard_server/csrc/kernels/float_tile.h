// The register tile under float matrix products and attention.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

constexpr int kFloatRows = 6;

// The most vectors across that leave registers for the operands.
constexpr int tile_vectors(int rows) { return rows * 5 < kRegisters ? 4 : 2; }

// sums[r][v] += a[r][k] * b[v][k], for k in order, where each of `b` points at an equal share of
// the vectors, side by side. May prefetch `ahead` bytes past b.
template <bool Prefetch = false, int Rows, int Vectors, int Streams, class T>
INLINE void float_tile(F (&sums)[Rows][Vectors], const float* a, size_t a_stride,
                       const T* const (&b)[Streams], size_t b_stride, int depth,
                       ptrdiff_t ahead = 0) {
  constexpr int kEach = Vectors / Streams;
  _Pragma("GCC unroll 2") for (size_t k = 0; k < size_t(depth); ++k) {
    if constexpr (Prefetch) {
      UNROLL for (const T* stream : b) {
        UNROLL for (size_t line = 0; line < sizeof(T) * kLanes * kEach; line += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(stream + k * b_stride) + ahead + line);
        }
      }
    }
    // Hold the shorter side in registers.
    if constexpr (Rows < Vectors) {
      F left[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) left[r] = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const F right = load(b[v / kEach] + k * b_stride, v % kEach);
        UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = fmadd(left[r], right, sums[r][v]);
      }
    } else {
      F right[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) right[v] =
          load(b[v / kEach] + k * b_stride, v % kEach);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const F left = splat(a[r * a_stride + k]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fmadd(left, right[v], sums[r][v]);
      }
    }
  }
}

}  // namespace
}  // namespace shardline
