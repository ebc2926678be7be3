// The register tile under float matrix products and attention.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

constexpr int kFloatRows = 6;

// The most vectors across that leave registers for the operands.
constexpr int tile_vectors(int rows) { return rows * 5 < kRegisters ? 4 : 2; }

// For a lambda that only prefetches, whose calls GCC would drop as having no effect.
#define PREFETCHES __attribute__((always_inline))

template <size_t Bytes>
INLINE void prefetch(const void* from, ptrdiff_t ahead = 0) {
  UNROLL for (size_t line = 0; line < Bytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(from) + ahead + line);
  }
}

// sums[r][v] += a[r][k] * b[v][k], for k in order, where each of `b` points at an equal share of
// the vectors, side by side. `fetch` is how many bytes past b to prefetch, or does that for a k.
template <int Rows, int Vectors, int Streams, class T, class Fetch>
INLINE void float_tile(F (&sums)[Rows][Vectors], const float* a, size_t a_stride,
                       const T* const (&b)[Streams], size_t b_stride, int depth, Fetch fetch) {
  constexpr int kEach = Vectors / Streams;
  _Pragma("GCC unroll 2") for (size_t k = 0; k < size_t(depth); ++k) {
    if constexpr (std::is_integral_v<Fetch>) {
      UNROLL for (const T* stream : b) {
        prefetch<sizeof(T) * kLanes * kEach>(stream + k * b_stride, fetch);
      }
    } else {
      fetch(k);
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
