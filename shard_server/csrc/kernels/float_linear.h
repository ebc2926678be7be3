// 16-bit and 32-bit weights times float activations.
#pragma once

#include "float_tile.h"
#include "panels.h"

namespace shardline {
namespace {

// Two panels, which a tile of few rows needs to keep the multipliers busy.
template <int Rows, class T>
void float_panels(const Product& p, int row, int panel) {
  constexpr int kVectors = tile_vectors(Rows);
  const size_t depth = p.weight->depth;
  const T* weights = reinterpret_cast<const T*>(p.weight->data) + panel * depth * kPanel;
  for (int first = 0; first < 4; first += kVectors) {
    const T* columns[kVectors / 2];
    UNROLL for (int i = 0; i < kVectors / 2; ++i) columns[i] =
        weights + (first / 2 + i) * depth * kPanel;
    F sums[Rows][kVectors] = {};
    float_tile(sums, p.x + row * depth, depth, columns, kPanel, depth, kPrefetchDistance / 2);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store_output(p, row + r, panel * kPanel + (first + v) * kLanes, sums[r][v]);
      }
    }
  }
}

template <class T>
Method float_method(const Matrix& m) {
  const auto run = [](const Product& p, int first, int count, int panel) {
    for (int row = 0; row < count; row += kFloatRows)
      with_constant<kFloatRows>(
          count - row, [&](auto height) { float_panels<height(), T>(p, first + row, panel); });
  };
  return {nullptr,    run, 0, sizeof(T) * kPanel * m.depth, std::max(24, 65536 / m.depth),
          kFloatRows, 2};
}

}  // namespace
}  // namespace shardline
