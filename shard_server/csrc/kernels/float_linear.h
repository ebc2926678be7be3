// 16-bit and 32-bit weights times float activations.
#pragma once

#include "float_tile.h"
#include "panels.h"

namespace shardline {
namespace {

// Two panels, which a tile of few rows needs to keep the multipliers busy.
template <int Rows, class T>
void float_panels(const Linear& op, int row, int panel) {
  constexpr int kVectors = tile_vectors(Rows);
  const size_t depth = op.weight.depth;
  const T* weights = reinterpret_cast<const T*>(op.weight.data) + panel * depth * kPanel;
  for (int first = 0; first < 4; first += kVectors) {
    const T* columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = weights + (first + v) / 2 * depth * kPanel + v % 2 * kLanes;
    }
    F sums[Rows][kVectors] = {};
    float_tile<Rows, kVectors, true>(sums, op.x + row * depth, depth, columns, kPanel, depth,
                                     kPrefetchDistance / 2);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store_output(op, row + r, panel * kPanel + (first + v) * kLanes, sums[r][v]);
      }
    }
  }
}

template <class T>
void float_linear(ThreadPool& pool, const Linear& op, int rows) {
  const int band = band_rows(rows, std::max(24, 65536 / op.weight.depth), kFloatRows);
  const int panels = round_up(ceil_div(op.weight.outputs, kPanel), 2);
  const size_t panel_bytes = sizeof(T) * kPanel * op.weight.depth;
  for_panels(pool, rows, band, panels, 2, panel_bytes, [&](int first, int count, int panel) {
    for (int row = 0; row < count; row += kFloatRows)
      with_constant<kFloatRows>(
          count - row, [&](auto height) { float_panels<height(), T>(op, first + row, panel); });
  });
}

}  // namespace
}  // namespace shardline
