// FP8 weights, with a scale per output and group of inputs, times float activations.
#pragma once

#include "float_tile.h"
#include "minifloat.h"
#include "panels.h"

namespace shardline {
namespace {

template <int Rows>
void fp8_panels(const Product& p, int row, int panel) {
  constexpr int kVectors = tile_vectors(Rows);
  const Matrix& m = *p.weight;
  const size_t depth = m.depth, padded = round_up(m.outputs, 2 * kPanel);
  const E4m3* weights = reinterpret_cast<const E4m3*>(m.data) + panel * depth * kPanel;
  for (int first = 0; first < 4; first += kVectors) {
    const int column = panel * kPanel + first * kLanes;
    const float* scales = m.scales + column;
    F totals[Rows][kVectors];
    clear<Rows>(totals);
    for (int k = 0, end = m.first_group; k < m.depth; k = end, end += m.group, scales += padded) {
      const E4m3* columns[kVectors / 2];
      UNROLL for (int i = 0; i < kVectors / 2; ++i) columns[i] =
          weights + ((first / 2 + i) * depth + k) * kPanel;
      F sums[Rows][kVectors] = {};
      float_tile(sums, p.x + row * depth + k, depth, columns, kPanel, std::min(end, m.depth) - k,
                 kPrefetchDistance / 2);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          totals[r][v] = fmadd(sums[r][v], load(scales + v * kLanes), totals[r][v]);
        }
      }
    }
    for (int r = 0; r < Rows; ++r)
      for (int v = 0; v < kVectors; ++v)
        store_output(p, row + r, column + v * kLanes, totals[r][v] * E4m3::kUnit);
  }
}

Method fp8_method(const Matrix& m) {
  const auto run = [](const Product& p, int first, int count, int panel) {
    for (int row = 0; row < count; row += kFloatRows)
      with_constant<kFloatRows>(count - row,
                                [&](auto height) { fp8_panels<height()>(p, first + row, panel); });
  };
  return {nullptr, run, 0, size_t(kPanel) * m.depth, std::max(24, 65536 / m.depth), kFloatRows, 2};
}

}  // namespace
}  // namespace shardline
