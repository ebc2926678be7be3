// The matmul of float32, float16 or bfloat16 weights with float32 activations. A panel is [depth,
// kPanel], and weights are widened as they are loaded.
#pragma once

#include "float_tile.h"
#include "matmul_common.h"

namespace shardline {
namespace {

// Gives float_tile the function that prefetches these panels.
template <class T, int Panels>
INLINE auto prefetcher(const T* const (&panels)[Panels]) {
  return [&panels](size_t k) PREFETCHES {
    constexpr size_t kRowBytes = sizeof(T) * kPanel, kRows = 64 * kPrefetchedPages / kRowBytes;
    UNROLL for (const T* panel : panels) {
      prefetch<kRowBytes>(panel + k * kPanel, kPrefetchDistance);
      if (k % kRows == 0) prefetch_across_pages<kPrefetchedPages>(panel + k * kPanel);
    }
  };
}

// Computes Rows rows of two panels. With few rows, one panel has too few independent sums to hide
// the FMA's latency.
template <int Rows, class T>
void float_panels(const Matmul& matmul, int row, int panel) {
  constexpr int kVectors = tile_vectors(Rows);
  const size_t depth = matmul.weight->depth;
  const T* weights = reinterpret_cast<const T*>(matmul.weight->data) + panel * depth * kPanel;
  for (int first = 0; first < 4; first += kVectors) {
    const T* columns[kVectors / 2];
    UNROLL for (int i = 0; i < kVectors / 2; ++i) columns[i] =
        weights + (first / 2 + i) * depth * kPanel;
    F sums[Rows][kVectors] = {};
    float_tile(sums, matmul.x + row * depth, depth, columns, kPanel, depth, prefetcher(columns));
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store_output(matmul, row + r, panel * kPanel + (first + v) * kLanes, sums[r][v]);
      }
    }
  }
}

// `tile` computes a constant number of rows of two panels.
template <class Tile>
MatmulKernel float_tile_kernel(size_t panel_bytes, int depth, Tile) {
  const auto run = [](const Matmul& matmul, const MatmulTask& task) {
    const int end = task.first_row + task.rows;
    for (int panel = task.first_panel; panel < task.end_panel; panel += 2)
      for (int row = task.first_row; row < end; row += kFloatRows)
        with_constant<kFloatRows>(end - row, [&](auto rows) { Tile{}(rows, matmul, row, panel); });
  };
  return {nullptr, run, 0, panel_bytes, std::max(24, 65536 / depth), kFloatRows, 2};
}

template <class T>
MatmulKernel float_kernel(const Matrix& m) {
  return float_tile_kernel(sizeof(T) * kPanel * m.depth, m.depth,
                           [](auto rows, auto&... at) { float_panels<rows(), T>(at...); });
}

}  // namespace
}  // namespace shardline
