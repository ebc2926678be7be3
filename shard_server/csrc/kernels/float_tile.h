// The float microkernel of the matmuls, LoRA and attention: a tile of sums that stays in registers.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// The rows of a full tile.
constexpr int kFloatRows = 6;

// A tile's width in vectors: 4 if that leaves registers for the operands, or else 2.
constexpr int tile_vectors(int rows) { return rows * 5 < kRegisters ? 4 : 2; }

// Marks a lambda that only prefetches. Unless it is inlined, GCC drops its calls as having no
// effect.
#define PREFETCHES __attribute__((always_inline))

template <size_t NumBytes>
INLINE void prefetch(const void* from, ptrdiff_t ahead = 0) {
  UNROLL for (size_t line = 0; line < NumBytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(from) + ahead + line);
  }
}

// sums[r][v] += a[r][k] * (vector v of b's row k), for each k under `depth`, in order.
//
// The vectors are divided equally among the pointers in `b`, each of which has its share side by
// side. `fetch` is either the prefetch distance in bytes, or a function that prefetches for step k.
template <int Rows, int Vectors, int Streams, class T, class Fetch>
INLINE void float_tile(F (&sums)[Rows][Vectors], const float* a, size_t a_stride,
                       const T* const (&b)[Streams], size_t b_stride, int depth, Fetch fetch) {
  constexpr int kStreamVectors = Vectors / Streams;
  _Pragma("GCC unroll 2") for (size_t k = 0; k < size_t(depth); ++k) {
    if constexpr (std::is_integral_v<Fetch>) {
      UNROLL for (const T* stream : b) {
        prefetch<sizeof(T) * kLanes * kStreamVectors>(stream + k * b_stride, fetch);
      }
    } else {
      fetch(k);
    }
    // Keep the operand with fewer vectors in registers, and stream the other.
    if constexpr (Rows < Vectors) {
      F left[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) left[r] = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const F right = load(b[v / kStreamVectors] + k * b_stride, v % kStreamVectors);
        UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = fmadd(left[r], right, sums[r][v]);
      }
    } else {
      F right[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) right[v] =
          load(b[v / kStreamVectors] + k * b_stride, v % kStreamVectors);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const F left = splat(a[r * a_stride + k]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fmadd(left, right[v], sums[r][v]);
      }
    }
  }
}

}  // namespace
}  // namespace shardline
