// The matmul of quantized weights with activations that are quantized in blocks, as in llama.cpp.
// This file takes the microkernels through a task's rows and panels.
#pragma once

#include "int16_panel.h"
#include "quantized_tile.h"
#include "rotated_panel.h"
#include "super_block_panel.h"
#include "table_panel.h"

namespace shardline {
namespace {

template <int Rows, Storage Kind, int Block>
INLINE void any_tile(auto& panel, const InputBlock<Block>* x, size_t stride, int blocks,
                     auto sums) {
  if constexpr (has_super_blocks(Kind))
    super_block_tile<Rows, super_block_format(Kind)>(panel, x, stride, blocks, sums);
  else
    quantized_tile<Rows, Block>(panel, x, stride, blocks, sums);
}

// Gives the panel reader advanced. As a copy, it can stay in registers.
template <int Rows, Storage Kind, class Panel>
OUTLINE Panel outlined_tile(const Panel& start, auto... arguments) {
  Panel panel = start;
  any_tile<Rows, Kind>(panel, arguments...);
  return Panel(panel);
}

// The limit on the rows in one call of quantized_panel.
constexpr int kBandRows = 128;
// The limit on the rows of a tile that reads packed weights. The registers hold no more.
constexpr int kPackedTileRows = kLanes == 16 ? 2 * kTileRows : kTileRows;

// Multiplies a few rows by one panel of each stream. The panels take turns.
template <int Rows, Storage Kind, int Block>
OUTLINE void stream_panels(const Matmul& matmul, int first_row, int panel, Streams streams) {
  using Packed = PackedPanel<Kind, Block>;
  constexpr int kTurn = ceil_div(512, Packed::kBlockBytes);
  const Matrix& m = *matmul.weight;
  const int blocks = m.depth / m.activation_block;
  const auto* x = first_block<Block>(matmul, first_row);
  const int count = ceil_div(streams.end - panel, streams.gap);
  typename Packed::Sum sums[kMaxStreams][Rows][2];
  std::optional<Packed> readers[kMaxStreams];
  for (int i = 0; i < count; ++i)
    readers[i].emplace(m, panel + i * streams.gap), clear<Rows>(sums[i]);
  for (int first = 0; first < blocks; first += kTurn)
    for (int i = 0; i < count; ++i) {
      Packed reader = *readers[i];
      any_tile<Rows, Kind>(reader, x + first * kTileRows, blocks * kTileRows,
                           kTurn == 1 ? 1 : std::min(kTurn, blocks - first), sums[i]);
      readers[i] = reader;
    }
  for (int i = 0; i < count; ++i)
    store_rows(matmul, first_row, Rows, panel + i * streams.gap, sums[i],
               row_scales<Block>(matmul) + first_row);
}

// Multiplies more rows by one panel. The first tile also decodes a chunk of the panel that fits the
// L1 cache. The other tiles read that chunk, and prefetch the next one meanwhile.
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
    if (!first) clear<Rows>(sums + row), prefetch_outputs(matmul, first_row + row, Rows, panel);
    const auto after = outlined_tile<Rows, Kind>(weights, x + row * blocks + first * kTileRows,
                                                 blocks * kTileRows, count, sums + row);
    if (first + count == blocks)
      store_rows(matmul, first_row + row, Rows, panel, sums + row, scales + row);
    return after;
  };

  Packed packed(m, panel);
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
  const auto run = [](const Matmul& matmul, const MatmulTask& task) {
    for (int panel = task.first_panel; panel < task.end_panel; ++panel)
      if (task.rows > kPackedTileRows)
        quantized_panel<Kind, Block>(matmul, task.first_row, task.rows, panel);
      else
        with_constant<kPackedTileRows>(task.rows, [&](auto rows) {
          stream_panels<rows(), Kind, Block>(matmul, task.first_row, panel, task.streams);
        });
  };
  return {.prepare = prepare,
          .run = run,
          .row_bytes = input_row_bytes<Block>(m),
          .panel_bytes = PackedPanel<Kind, Block>::bytes(m),
          .max_rows = kBandRows,
          .tile_rows = kTileRows,
          .max_streamed_rows =
              has_short_blocks(PackedPanel<Kind, Block>::kBlockBytes) ? kPackedTileRows : 0};
}

}  // namespace
}  // namespace shardline
