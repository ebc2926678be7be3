// 4-bit and 8-bit weights times activations that are quantized to int8 per block. The sum within a
// block is an exact integer, and blocks are added in order, so tile shapes cannot change a result.
#pragma once

#include <utility>

#include "activations.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

// Adds `blocks` blocks to sums[row][vector], and gives the panel after them.
template <int Rows, int Block, class Panel>
OUTLINE Panel quantized_tile(const Panel& start, const InputBlock<Block>* x, int blocks,
                             F (*__restrict sums)[2]) {
  Panel panel = start;
  for (int block = 0; block < blocks; ++block, x += kTileRows, panel.next()) {
    I dots[Rows][2] = {}, earlier[Rows][2] = {};
    UNROLL for (int quad = 0; quad < Block / 4; ++quad) {
      const I codes[2] = {panel.codes(quad, 0), panel.codes(quad, 1)};
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto inputs = quad_of(x[r].values, quad);
        UNROLL for (int v = 0; v < 2; ++v) {
          if (quad == Panel::kRun) earlier[r][v] = std::exchange(dots[r][v], I{});
          dots[r][v] = Panel::kNarrow ? dot_narrow(dots[r][v], codes[v], inputs)
                                      : dot_wide(dots[r][v], codes[v], inputs);
        }
      }
    }
    const Affine weights[2] = {panel.affine(0), panel.affine(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Multiple& scale = x[r].scale;
        F dot = Panel::kNarrow ? scale.times_total(dots[r][v]) : to_float(dots[r][v]) * scale.value;
        if (Panel::kRun < Block / 4) dot += scale.times_total(earlier[r][v]);
        const F offset = fmadd(weights[v].offset, splat(x[r].sum), sums[r][v]);
        sums[r][v] = fmadd(dot, weights[v].scale, offset);
      }
    }
  }
  return Panel(panel);
}

OUTLINE void store_rows(const Product& p, int first, int count, int panel, const F (*sums)[2],
                        const float* units) {
  for (int r = 0; r < count; ++r) {
    UNROLL for (int v = 0; v < 2; ++v)
        store_output(p, first + r, panel * kPanel + v * kLanes, sums[r][v] * units[r]);
  }
}

constexpr int kBandRows = 128;

// With several tiles, the first decodes as much of the panel as fits the first-level cache, and the
// others run over that, while they fetch the next part.
template <Storage Kind, int Block>
void quantized_panel(const Product& p, int first_row, int rows, int panel) {
  using Packed = PackedPanel<Kind, Block>;
  const Matrix& m = *p.weight;
  const int blocks = m.depth / Block;
  const auto* x = static_cast<const InputBlock<Block>*>(p.inputs) + size_t(first_row) * blocks;
  const float* units = row_units<Block>(p) + first_row;
  F sums[kBandRows][2];
  const auto tile = [&](auto height, const auto& weights, int row, int first, int count) {
    constexpr int Rows = height;
    if (!first) clear<Rows>(sums + row);
    const auto rest = quantized_tile<Rows, Block>(weights, x + row * blocks + first * kTileRows,
                                                  count, sums + row);
    if (first + count == blocks)
      store_rows(p, first_row + row, Rows, panel, sums + row, units + row);
    return rest;
  };

  Packed packed(m, panel);
  if (rows <= kTileRows)
    return with_constant<kTileRows>(rows, [&](auto height) { tile(height, packed, 0, 0, blocks); });

  Decoded<Block> decoded[20480 / sizeof(Decoded<Block>)];
  const int span = ceil_div(blocks, ceil_div(blocks, std::size(decoded)));
  const int step =
      std::min(128, ceil_div(quantized_panel_bytes(m) / blocks, (rows - 1) / kTileRows));
  for (int first = 0; first < blocks; first += span) {
    const int count = std::min(span, blocks - first);
    packed = tile(std::integral_constant<int, kTileRows>{},
                  DecodingPanel<Packed, Block>{packed, decoded}, 0, first, count);
    const uint8_t* upcoming = packed.place() + kPrefetchDistance;
    for (int row = kTileRows; row < rows; row += kTileRows, upcoming += step * count)
      with_constant<kTileRows>(rows - row, [&](auto height) {
        tile(height, DecodedPanel<Packed, Block>{decoded, upcoming, step}, row, first, count);
      });
  }
}

template <Storage Kind, int Block>
Method quantized_method(const Matrix& m) {
  return {quantize_row<Block>,
          quantized_panel<Kind, Block>,
          m.depth / Block * sizeof(InputBlock<Block>) + sizeof(float),
          quantized_panel_bytes(m),
          kBandRows,
          kTileRows,
          1};
}

}  // namespace
}  // namespace shardline
