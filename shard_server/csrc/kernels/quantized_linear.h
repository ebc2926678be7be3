// 4-bit and 8-bit weights times activations that are quantized to int8 per block. The sum within a
// block is an exact integer, and blocks are added in order, so tile shapes cannot change a result.
#pragma once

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
void quantize_row(const Matrix& m, const float* x, InputBlock<Block>* out) {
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
    I dots[Rows][2] = {};
    UNROLL for (int quad = 0; quad < Block / 4; ++quad) {
      const I codes[2] = {panel.codes(quad, 0), panel.codes(quad, 1)};
      UNROLL for (int r = 0; r < Rows; ++r) {
        const I inputs = I{} + read<int32_t>(x[r].values + 4 * quad);
        UNROLL for (int v = 0; v < 2; ++v) {
          dots[r][v] = Panel::kNarrow ? dot_narrow(dots[r][v], codes[v], inputs)
                                      : dot_wide(dots[r][v], codes[v], inputs);
        }
      }
    }
    const Affine weights[2] = {panel.affine(0), panel.affine(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const F dot = to_float(Panel::kNarrow ? total(dots[r][v]) : dots[r][v]);
        const F offset = fmadd(weights[v].offset, splat(x[r].sum), sums[r][v]);
        sums[r][v] = fmadd(dot, weights[v].scale * x[r].scale, offset);
      }
    }
  }
}

// Decodes as much of the panel as fits the first-level cache, and runs every row over it.
template <int Bits, int Block>
void decoded_tiles(const Matrix& m, int panel, const InputBlock<Block>* x, int rows, F (*sums)[2]) {
  using Packed = PackedPanel<Bits, Block>;
  using Panel = DecodedPanel<Packed::kNarrow, Block>;
  typename Panel::Decoded decoded[20480 / sizeof(typename Panel::Decoded)];

  const int blocks = m.depth / Block, tiles = ceil_div(rows, kTileRows);
  const int span = ceil_div(blocks, ceil_div(blocks, std::size(decoded)));
  const size_t bytes = quantized_panel_bytes(m, Bits);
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

template <int Bits, int Block>
void quantized_linear(ThreadPool& pool, const Linear& op, int rows) {
  constexpr int kBandRows = 128;
  const Matrix& m = op.weight;
  const size_t blocks = m.depth / Block;
  auto* inputs = static_cast<InputBlock<Block>*>(
      scratch(Scratch::shared, round_up(rows, kTileRows) * blocks * sizeof(InputBlock<Block>)));
  pool.run(rows * m.depth < 8192 ? 1 : ceil_div(rows, kTileRows), [&](int task) {
    const size_t first = task * kTileRows;
    const size_t end = rows * m.depth < 8192 ? rows : std::min<size_t>(rows, first + kTileRows);
    for (size_t row = first; row < end; ++row)
      quantize_row(m, op.x + row * m.inputs,
                   inputs + row / kTileRows * kTileRows * blocks + row % kTileRows);
  });

  const auto multiply = [&](int first, int count, int panel) {
    const InputBlock<Block>* x = inputs + first * blocks;
    F sums[kBandRows][2];
    std::memset(sums, 0, count * sizeof sums[0]);
    if (count > 2 * kTileRows) {
      decoded_tiles<Bits, Block>(m, panel, x, count, sums);
    } else {
      for (int row = 0; row < count; row += kTileRows)
        with_constant<kTileRows>(count - row, [&](auto height) {
          quantized_tile<height(), Block>(PackedPanel<Bits, Block>(m, panel), x + row * blocks,
                                          blocks, sums + row);
        });
    }
    for (int row = 0; row < count; ++row)
      for (int v = 0; v < 2; ++v)
        store_output(op, first + row, panel * kPanel + v * kLanes, sums[row][v]);
  };
  for_panels(pool, rows, band_rows(rows, kBandRows, kTileRows), ceil_div(m.outputs, kPanel), 1,
             quantized_panel_bytes(m, Bits), multiply);
}

}  // namespace
}  // namespace shardline
