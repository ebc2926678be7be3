// The matmul of float32, float16 or bfloat16 weights with float32 activations. A panel is [depth,
// kPanel], and weights are widened as they are loaded.
#pragma once

#include "float_tile.h"
#include "matmul_common.h"

namespace shardline {
namespace {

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
    float_tile(sums, matmul.x + row * depth, depth, columns, kPanel, depth, kPrefetchDistance / 2);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store_output(matmul, row + r, panel * kPanel + (first + v) * kLanes, sums[r][v]);
      }
    }
  }
}

template <class T>
MatmulKernel float_kernel(const Matrix& m) {
  const auto run = [](const Matmul& matmul, int first, int count, int panel) {
    for (int row = 0; row < count; row += kFloatRows)
      with_constant<kFloatRows>(count - row, [&](auto tile_rows) {
        float_panels<tile_rows(), T>(matmul, first + row, panel);
      });
  };
  return {nullptr,    run, 0, sizeof(T) * kPanel * m.depth, std::max(24, 65536 / m.depth),
          kFloatRows, 2};
}

}  // namespace
}  // namespace shardline
