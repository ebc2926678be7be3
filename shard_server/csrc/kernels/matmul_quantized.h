// The matmul of quantized weights with activations that are quantized in blocks, as in llama.cpp.
// The dot product within a block is an exact integer, and the blocks are added in order, so the
// shape of a tile cannot change a result.
//
// The template parameter Block is the bytes of one row's block of activations.
#pragma once

#include <cstdlib>
#include <utility>

#include "int16_panel.h"
#include "quantize_inputs.h"
#include "quantized_panel.h"
#include "rotated_panel.h"

namespace shardline {
namespace {

// The integer microkernel. It adds `blocks` blocks to sums[row][vector], and gives the panel reader
// advanced past them. In x, each kTileRows rows are `stride` blocks after the ones before.
template <int Rows, int Block, class Panel>
OUTLINE Panel quantized_tile(const Panel& start, const InputBlock<Block>* x, size_t stride,
                             int blocks, typename Panel::Sum (*__restrict sums)[2]) {
  constexpr bool kAllIntegers = std::is_same_v<typename Panel::Sum, I>;
  // If a long block is unrolled further, it reads memory a quarter slower.
  constexpr int kUnrolled = Block > 32 ? 4 : Block / 4;
  Panel panel = start;
  const auto row = [&](int r) -> auto& { return x[r / kTileRows * stride + r % kTileRows]; };
  for (int block = 0; block < blocks; ++block, x += kTileRows, panel.next()) {
    I dots[Rows][2] = {}, first_dots[Rows][2] = {};
    if constexpr (kAllIntegers)
      UNROLL for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = I{} + row(r).start;
    _Pragma("GCC unroll 1") for (int from = 0; from < Block / 4; from += kUnrolled) {
      UNROLL for (int i = 0; i < kUnrolled; ++i) {
        const int quad = from + i;
        const I codes[2] = {panel.codes(quad, 0), panel.codes(quad, 1)};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto inputs = quad_of(row(r).values, quad);
          UNROLL for (int v = 0; v < 2; ++v) {
            // Start a second sum before a 16-bit one could overflow.
            if (i == Panel::kQuadsPerSum) first_dots[r][v] = std::exchange(dots[r][v], I{});
            dots[r][v] = dot<Panel::kCodes>(dots[r][v], codes[v], inputs);
          }
        }
      }
    }
    const decltype(panel.scale(0)) weights[2] = {panel.scale(0), panel.scale(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        if constexpr (kAllIntegers) {
          sums[r][v] = add_scaled(sums[r][v], dots[r][v], weights[v]);
        } else {
          const IntegerScale& scale = row(r).scale;
          F scaled = Panel::kCodes == Codes::narrow ? scale.times_sum(dots[r][v])
                                                    : to_float(dots[r][v]) * scale.value;
          if (Panel::kQuadsPerSum < Block / 4) scaled += scale.times_sum(first_dots[r][v]);
          F offset = sums[r][v];
          if (Panel::kCodes != Codes::int16)
            offset = fmadd(weights[v].offset, splat(row(r).sum), offset);
          sums[r][v] = fmadd(scaled, weights[v].scale, offset);
        }
      }
    }
  }
  return Panel(panel);
}

// Applies each row's activation scale, and stores one panel's outputs.
template <class Sum>
OUTLINE void store_rows(const Matmul& matmul, int first, int count, int panel, const Sum (*sums)[2],
                        const float* scales) {
  for (int r = 0; r < count; ++r) {
    UNROLL for (int v = 0; v < 2; ++v) {
      const int column = panel * kPanel + v * kLanes;
      F sum = __builtin_convertvector(sums[r][v], F);
      if constexpr (std::is_same_v<Sum, I>) sum *= load(matmul.weight->scales + column);
      store_output(matmul, first + r, column, sum * scales[r]);
    }
  }
}

// The limit on the rows in one call of quantized_panel.
constexpr int kBandRows = 128;
// The limit on the rows of a tile that reads packed weights. The registers hold no more.
constexpr int kPackedTileRows = kLanes == 16 ? 2 * kTileRows : kTileRows;

// Multiplies `rows` rows by one panel. A few rows read the packed weights directly. With more, the
// first tile also decodes a chunk of the panel that fits the L1 cache. The other tiles read that
// chunk, and prefetch the next one meanwhile.
template <Storage Kind, int Block>
void quantized_panel(const Matmul& matmul, int first_row, int rows, int panel) {
  using Packed = PackedPanel<Kind, Block>;
  const Matrix& m = *matmul.weight;
  const int blocks = m.depth / m.activation_block;
  const auto* x =
      static_cast<const InputBlock<Block>*>(matmul.prepared) + size_t(first_row) * blocks;
  const float* scales = row_scales<Block>(matmul) + first_row;
  typename Packed::Sum sums[kBandRows][2];
  const auto tile = [&](auto tile_rows, const auto& weights, int row, int first, int count) {
    constexpr int Rows = tile_rows;
    if (!first) clear<Rows>(sums + row);
    const auto after = quantized_tile<Rows, Block>(weights, x + row * blocks + first * kTileRows,
                                                   blocks * kTileRows, count, sums + row);
    if (first + count == blocks)
      store_rows(matmul, first_row + row, Rows, panel, sums + row, scales + row);
    return after;
  };

  Packed packed(m, panel);
  if (rows <= kPackedTileRows)
    return with_constant<kPackedTileRows>(
        rows, [&](auto tile_rows) { tile(tile_rows, packed, 0, 0, blocks); });

  Decoded<Packed, Block> decoded[20480 / sizeof(Decoded<Packed, Block>)];
  const int chunk_blocks = ceil_div(blocks, ceil_div(blocks, std::size(decoded)));
  constexpr int kLeadRows = Packed::kCodes == Codes::int16 ? kTileRows : kPackedTileRows;
  using FromDecoded = DecodedPanel<Packed, Block>;
  const size_t prefetch_stride =
      std::min(64, ceil_div(Packed::bytes(m) / blocks, ceil_div(rows - kLeadRows, kTileRows) *
                                                           FromDecoded::kPrefetchesPerBlock));
  for (int first = 0; first < blocks; first += chunk_blocks) {
    const int count = std::min(chunk_blocks, blocks - first);
    packed = tile(std::integral_constant<int, kLeadRows>{},
                  DecodingPanel<Packed, Block>{packed, decoded}, 0, first, count);
    const uint8_t* upcoming = packed.position() + kPrefetchDistance;
    for (int row = kLeadRows; row < rows;
         row += kTileRows, upcoming += FromDecoded::kPrefetchesPerBlock * prefetch_stride * count)
      with_constant<kTileRows>(rows - row, [&](auto tile_rows) {
        tile(tile_rows, FromDecoded{decoded, upcoming, prefetch_stride}, row, first, count);
      });
  }
}

template <Storage Kind, int Block>
MatmulKernel integer_kernel(const Matrix& m, void (*prepare)(const Matmul&, int)) {
  return {prepare,
          quantized_panel<Kind, Block>,
          m.depth / m.activation_block * sizeof(InputBlock<Block>) + sizeof(float),
          PackedPanel<Kind, Block>::bytes(m),
          kBandRows,
          kTileRows,
          1};
}

template <Storage Kind>
MatmulKernel quantized_kernel(const Matrix& m) {
  return m.activation_block == 32 ? integer_kernel<Kind, 32>(m, quantize_row<32>)
                                  : integer_kernel<Kind, 16>(m, quantize_row<16>);
}

template <Storage Kind>
MatmulKernel int16_kernel(const Matrix& m) {
  if constexpr (kHasInt16Dot) return integer_kernel<Kind, kInt16BlockBytes>(m, quantize_row_int16);
  std::abort();
}

}  // namespace
}  // namespace shardline
