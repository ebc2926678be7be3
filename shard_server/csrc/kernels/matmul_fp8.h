// The matmul of FP8 (E4M3) weights with float32 activations. A panel is [depth, kPanel]. Each
// output has a scale for each group of inputs, which is applied to that group's sum.
#pragma once

#include "fp8.h"
#include "matmul_float.h"

namespace shardline {
namespace {

// Computes Rows rows of two panels.
template <int Rows>
void fp8_panels(const Matmul& matmul, int row, int panel) {
  constexpr int kVectors = tile_vectors(Rows);
  const Matrix& m = *matmul.weight;
  const size_t depth = m.depth, padded = round_up(m.outputs, 2 * kPanel);
  const E4m3* weights = reinterpret_cast<const E4m3*>(m.data) + panel * depth * kPanel;
  for (int first = 0; first < 4; first += kVectors) {
    const int column = panel * kPanel + first * kLanes;
    const float* scales = m.scales + column;
    F totals[Rows][kVectors];
    clear<Rows>(totals);
    for (int k = 0, end = m.first_group_size; k < m.depth;
         k = end, end += m.group_size, scales += padded) {
      const E4m3* columns[kVectors / 2];
      UNROLL for (int i = 0; i < kVectors / 2; ++i) columns[i] =
          weights + ((first / 2 + i) * depth + k) * kPanel;
      F sums[Rows][kVectors] = {};
      float_tile(sums, matmul.x + row * depth + k, depth, columns, kPanel,
                 std::min(end, m.depth) - k, prefetcher(columns));
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          totals[r][v] = fmadd(sums[r][v], load(scales + v * kLanes), totals[r][v]);
        }
      }
    }
    for (int r = 0; r < Rows; ++r)
      for (int v = 0; v < kVectors; ++v)
        store_output(matmul, row + r, column + v * kLanes, totals[r][v] * E4m3::kUnit);
  }
}

MatmulKernel fp8_kernel(const Matrix& m) {
  return float_tile_kernel(size_t(kPanel) * m.depth, m.depth,
                           [](auto rows, auto&... at) { fp8_panels<rows()>(at...); });
}

}  // namespace
}  // namespace shardline
