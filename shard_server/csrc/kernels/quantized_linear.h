// 4-bit and 8-bit weights times activations that are quantized to int8 per block. The sum within a
// block is an exact integer, and blocks are added in order, so tile shapes cannot change a result.
#pragma once

#include <utility>

#include "quantized_panel.h"

namespace shardline {
namespace {

constexpr int kTileRows = 4;

// Stored as [row / kTileRows][block][row % kTileRows], so that a tile reads one stream.
template <int Block>
struct InputBlock {
  int8_t values[Block];
  float scale;
  float sum;  // of the dequantized values: what a weight's offset multiplies
};

template <int Block>
INLINE void quantize_block(const float* x, InputBlock<Block>& out) {
  F peaks{}, poison{};
  UNROLL for (int i = 0; i < Block; i += kLanes) {
    peaks = max(peaks, abs(load(x + i)));
    poison += load(x + i) * 0.f;  // NaN if an input is not finite
  }
  const float peak = max_lanes(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  F sums = poison;
  UNROLL for (int i = 0; i < Block; i += kLanes) {
    const F shifted = load(x + i) * inverse + kRounder;
    to_bytes(out.values + i, (I)shifted);
    sums += shifted - kRounder;
  }
  out.scale = peak * (1.f / 127);
  out.sum = sum_lanes(sums) * out.scale;
}

template <int Block>
void quantize_row(const Product& p, int row) {
  const Matrix& m = *p.weight;
  const float* x = p.x + size_t(row) * m.inputs;
  auto* out = static_cast<InputBlock<Block>*>(p.inputs) +
              size_t(row / kTileRows * kTileRows) * (m.depth / Block) + row % kTileRows;
  for (int k = 0; k < m.depth; k += Block, out += kTileRows) {
    if (!m.gather) {
      quantize_block(x + k, *out);
      continue;
    }
    float gathered[Block];
    for (int i = 0; i < Block; ++i) gathered[i] = m.gather[k + i] < 0 ? 0 : x[m.gather[k + i]];
    quantize_block(gathered, *out);
  }
}

// Adds `blocks` blocks to sums[row][vector].
template <int Rows, int Block, class Panel>
__attribute__((noinline)) void quantized_tile(Panel panel, const InputBlock<Block>* x, int blocks,
                                              F (*__restrict sums)[2]) {
  for (int block = 0; block < blocks; ++block, x += kTileRows, panel.next()) {
    I dots[Rows][2] = {}, earlier[Rows][2] = {};
    UNROLL for (int quad = 0; quad < Block / 4; ++quad) {
      const I codes[2] = {panel.codes(quad, 0), panel.codes(quad, 1)};
      UNROLL for (int r = 0; r < Rows; ++r) {
        const I inputs = I{} + read<int32_t>(x[r].values + 4 * quad);
        UNROLL for (int v = 0; v < 2; ++v) {
          if (quad == Panel::kRun) earlier[r][v] = total(std::exchange(dots[r][v], I{}));
          dots[r][v] = Panel::kNarrow ? dot_narrow(dots[r][v], codes[v], inputs)
                                      : dot_wide(dots[r][v], codes[v], inputs);
        }
      }
    }
    const Affine weights[2] = {panel.affine(0), panel.affine(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const F dot = to_float(Panel::kNarrow ? earlier[r][v] + total(dots[r][v]) : dots[r][v]);
        const F offset = fmadd(weights[v].offset, splat(x[r].sum), sums[r][v]);
        sums[r][v] = fmadd(dot, weights[v].scale * x[r].scale, offset);
      }
    }
  }
}

// Decodes as much of the panel as fits the first-level cache, and runs every row over it.
template <Storage Kind, int Block>
void decoded_tiles(const Matrix& m, int panel, const InputBlock<Block>* x, int rows, F (*sums)[2]) {
  using Packed = PackedPanel<Kind, Block>;
  using Panel = DecodedPanel<Packed, Block>;
  typename Panel::Decoded decoded[20480 / sizeof(typename Panel::Decoded)];

  const int blocks = m.depth / Block, tiles = ceil_div(rows, kTileRows);
  const int span = ceil_div(blocks, ceil_div(blocks, std::size(decoded)));
  const size_t bytes = quantized_panel_bytes(m);
  const int step = std::min(128, ceil_div(bytes / blocks, tiles));
  Packed packed(m, panel);
  for (int first = 0; first < blocks; first += span) {
    const int count = std::min(span, blocks - first);
    for (int block = 0; block < count; ++block, packed.next()) {
      UNROLL for (int v = 0; v < 2; ++v) {
        UNROLL for (int q = 0; q < Block / 4; ++q) decoded[block].codes[q][v] = packed.codes(q, v);
        decoded[block].affine[v] = packed.affine(v);
      }
    }
    const uint8_t* upcoming = m.data + panel * bytes + (first + count) * bytes / blocks;
    for (int row = 0; row < rows; row += kTileRows, upcoming += step * count)
      with_constant<kTileRows>(rows - row, [&](auto height) {
        quantized_tile<height(), Block>(Panel{decoded, upcoming, step},
                                        x + row * blocks + first * kTileRows, count, sums + row);
      });
  }
}

constexpr int kBandRows = 128;

template <Storage Kind, int Block>
void quantized_panel(const Product& p, int first, int count, int panel) {
  const Matrix& m = *p.weight;
  const size_t blocks = m.depth / Block;
  const auto* x = static_cast<const InputBlock<Block>*>(p.inputs) + first * blocks;
  F sums[kBandRows][2];
  std::memset(sums, 0, count * sizeof sums[0]);
  if (count > 2 * kTileRows) {
    decoded_tiles<Kind, Block>(m, panel, x, count, sums);
  } else {
    for (int row = 0; row < count; row += kTileRows)
      with_constant<kTileRows>(count - row, [&](auto height) {
        quantized_tile<height(), Block>(PackedPanel<Kind, Block>(m, panel), x + row * blocks,
                                        blocks, sums + row);
      });
  }
  for (int row = 0; row < count; ++row)
    for (int v = 0; v < 2; ++v)
      store_output(p, first + row, panel * kPanel + v * kLanes, sums[row][v]);
}

template <Storage Kind, int Block>
Method quantized_method(const Matrix& m) {
  return {quantize_row<Block>,
          quantized_panel<Kind, Block>,
          m.depth / Block * sizeof(InputBlock<Block>),
          quantized_panel_bytes(m),
          kBandRows,
          kTileRows,
          1};
}

}  // namespace
}  // namespace shardline
