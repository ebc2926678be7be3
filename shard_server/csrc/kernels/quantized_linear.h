// Integer weights times activations that are quantized per block. The sum within a block is an
// exact integer, and blocks are added in order, so tile shapes cannot change a result.
#pragma once

#include <cstdlib>
#include <utility>

#include "activations.h"
#include "quantized_panel.h"
#include "short_panel.h"

namespace shardline {
namespace {

// Adds `blocks` blocks to sums[row][vector], and gives the panel after them. Groups of kTileRows
// rows lie `stride` apart.
template <int Rows, int Block, class Panel>
OUTLINE Panel quantized_tile(const Panel& start, const InputBlock<Block>* x, size_t stride,
                             int blocks, F (*__restrict sums)[2]) {
  // Unrolled further, a long block reads memory a quarter slower.
  constexpr int kUnrolled = Block > 32 ? 4 : Block / 4;
  Panel panel = start;
  const auto row = [&](int r) -> auto& { return x[r / kTileRows * stride + r % kTileRows]; };
  for (int block = 0; block < blocks; ++block, x += kTileRows, panel.next()) {
    I dots[Rows][2] = {}, earlier[Rows][2] = {};
    _Pragma("GCC unroll 1") for (int from = 0; from < Block / 4; from += kUnrolled) {
      UNROLL for (int i = 0; i < kUnrolled; ++i) {
        const int quad = from + i;
        const I codes[2] = {panel.codes(quad, 0), panel.codes(quad, 1)};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto inputs = quad_of(row(r).values, quad);
          UNROLL for (int v = 0; v < 2; ++v) {
            if (i == Panel::kRun) earlier[r][v] = std::exchange(dots[r][v], I{});
            dots[r][v] = dot<Panel::kCodes>(dots[r][v], codes[v], inputs);
          }
        }
      }
    }
    const Affine weights[2] = {panel.affine(0), panel.affine(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Multiple& scale = row(r).scale;
        F own = Panel::kCodes == Codes::narrow ? scale.times_total(dots[r][v])
                                               : to_float(dots[r][v]) * scale.value;
        if (Panel::kRun < Block / 4) own += scale.times_total(earlier[r][v]);
        F offset = sums[r][v];
        if (Panel::kCodes != Codes::shorts)
          offset = fmadd(weights[v].offset, splat(row(r).sum), offset);
        sums[r][v] = fmadd(own, weights[v].scale, offset);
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
// The most rows in a tile that reads the stored form: as many as the registers hold.
constexpr int kFirstRows = kLanes == 16 ? 2 * kTileRows : kTileRows;

// With several tiles, the first decodes as much of the panel as fits the first-level cache, and the
// others run over that, while they fetch the next part.
template <Storage Kind, int Block>
void quantized_panel(const Product& p, int first_row, int rows, int panel) {
  using Packed = PackedPanel<Kind, Block>;
  const Matrix& m = *p.weight;
  const int blocks = m.depth / m.block;
  const auto* x = static_cast<const InputBlock<Block>*>(p.inputs) + size_t(first_row) * blocks;
  const float* units = row_units<Block>(p) + first_row;
  F sums[kBandRows][2];
  const auto tile = [&](auto height, const auto& weights, int row, int first, int count) {
    constexpr int Rows = height;
    if (!first) clear<Rows>(sums + row);
    const auto rest = quantized_tile<Rows, Block>(weights, x + row * blocks + first * kTileRows,
                                                  blocks * kTileRows, count, sums + row);
    if (first + count == blocks)
      store_rows(p, first_row + row, Rows, panel, sums + row, units + row);
    return rest;
  };

  Packed packed(m, panel);
  if (rows <= kFirstRows)
    return with_constant<kFirstRows>(rows,
                                     [&](auto height) { tile(height, packed, 0, 0, blocks); });

  Decoded<Block> decoded[20480 / sizeof(Decoded<Block>)];
  const int span = ceil_div(blocks, ceil_div(blocks, std::size(decoded)));
  constexpr int kLead = Packed::kCodes == Codes::shorts ? kTileRows : kFirstRows;
  using Rest = DecodedPanel<Packed, Block>;
  const size_t gap = std::min(
      64, ceil_div(Packed::bytes(m) / blocks, ceil_div(rows - kLead, kTileRows) * Rest::kFetches));
  for (int first = 0; first < blocks; first += span) {
    const int count = std::min(span, blocks - first);
    packed = tile(std::integral_constant<int, kLead>{},
                  DecodingPanel<Packed, Block>{packed, decoded}, 0, first, count);
    const uint8_t* upcoming = packed.place() + kPrefetchDistance;
    for (int row = kLead; row < rows; row += kTileRows, upcoming += Rest::kFetches * gap * count)
      with_constant<kTileRows>(rows - row, [&](auto height) {
        tile(height, Rest{decoded, upcoming, gap}, row, first, count);
      });
  }
}

template <Storage Kind, int Block>
Method integer_method(const Matrix& m, void (*prepare)(const Product&, int)) {
  return {prepare,
          quantized_panel<Kind, Block>,
          m.depth / m.block * sizeof(InputBlock<Block>) + sizeof(float),
          PackedPanel<Kind, Block>::bytes(m),
          kBandRows,
          kTileRows,
          1};
}

template <Storage Kind>
Method quantized_method(const Matrix& m) {
  return m.block == 32 ? integer_method<Kind, 32>(m, quantize_row<32>)
                       : integer_method<Kind, 16>(m, quantize_row<16>);
}

template <Storage Kind>
Method short_method(const Matrix& m) {
  if constexpr (kShorts) return integer_method<Kind, kShortBytes>(m, shorten_row);
  std::abort();
}

}  // namespace
}  // namespace shardline
