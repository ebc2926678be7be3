// The matmul on Intel's AMX, for many rows and the formats that sum at least 64 inputs as integers.
// It adds the same integers in the same order as the AVX-512 kernels, so it gives the same bits.
#pragma once

#include "amx_panel.h"
#include "matmul_quantized.h"

namespace shardline {
namespace {

// The activations as tiles [row / 16, depth / 64]. They follow the blocks and the rows' scales.
template <int Block>
Tile* input_tiles(const Matmul& matmul, size_t row) {
  const size_t before = round_up(matmul.rows, kAmxRows) * input_row_bytes<Block>(*matmul.weight);
  return reinterpret_cast<Tile*>(static_cast<char*>(matmul.prepared) + before) +
         row / kAmxRows * (matmul.weight->depth / kAmxDepth);
}

template <int Block, auto quantize>
void quantize_row_to_tiles(const Matmul& matmul, int row) {
  quantize(matmul, row);
  constexpr int kPiece = std::min(Block, kAmxDepth);
  const InputBlock<Block>* blocks = first_block<Block>(matmul, row);
  Tile* tiles = input_tiles<Block>(matmul, row);
  for (size_t k = 0; k < size_t(matmul.weight->depth); k += kPiece)
    std::memcpy(reinterpret_cast<char*>(tiles[k / kAmxDepth].rows + row % kAmxRows) + k % kAmxDepth,
                blocks[k / Block * kTileRows].values + k % Block, kPiece);
}

// This needs no blocks, as AMX gets the codes with their middle already subtracted.
template <>
void quantize_row_to_tiles<kRotatedBlock, quantize_row_rotated>(const Matmul& matmul, int row) {
  const auto [x, inverse] = rotated_inputs(matmul, row);
  Tile* tiles = input_tiles<kRotatedBlock>(matmul, row);
  for (int k = 0, depth = matmul.weight->depth; k < depth; k += kAmxDepth, ++tiles) {
    UNROLL for (int i = 0; i < kAmxDepth; i += kLanes) {
      to_u8(reinterpret_cast<char*>(tiles->rows + row % kAmxRows) + i,
            (I)fmadd(load(x + k + i), inverse, splat(kRounder)));
    }
  }
}

// The registers 0 to 3 hold the sums, in the order of WeightTiles.
template <int Planes>
INLINE void multiply_tiles(const Tile& inputs, const WeightTiles<Planes>& weights) {
  tile_stream<4>(inputs);
  tile_load<5>(weights.tiles[0][0]), tile_dot<0, 4, 5, uint8_t>();
  tile_load<6>(weights.tiles[0][1]), tile_dot<1, 4, 6, uint8_t>();
  if constexpr (Planes == 2) {
    tile_load<7>(weights.tiles[1][0]), tile_dot<2, 4, 7, int8_t>();
    tile_load<5>(weights.tiles[1][1]), tile_dot<3, 4, 5, int8_t>();
  }
}

// Decodes a chunk of one panel, takes it through all the rows, and goes on to the next. The vector
// units add up each tile of dot products while AMX computes the one after it.
template <Storage Kind, int Block>
OUTLINE void amx_panel(const Matmul& matmul, int first_row, int rows, int index) {
  using Panel = AmxPanel<Kind, Block>;
  constexpr int kPlanes = Panel::kPlanes, kSteps = Panel::kChunk / kAmxDepth;
  constexpr int kLead = 2;  // decoding stays so far ahead, as a tile must wait for its stores
  const Matrix& m = *matmul.weight;
  const int blocks = m.depth / Block, all_steps = m.depth / kAmxDepth;
  const InputBlock<Block>* x = first_block<Block>(matmul, first_row);
  const Tile* inputs = input_tiles<Block>(matmul, first_row);
  Panel panel(m, index);
  WeightTiles<kPlanes> weights[kSteps];
  typename Panel::Scale scales[2][2];  // of this chunk and the one before
  typename Panel::Sum sums[kBandRows][2];
  std::memset(sums, 0, round_up(rows, kTileRows) * sizeof sums[0]);

  Tile dots[kPlanes][2];
  int waiting_row = 0, waiting_end = 0, waiting_chunk = 0;  // the rows in `dots`
  const auto add_waiting = [&](int count) __attribute__((always_inline)) {
    const auto* block = x + waiting_chunk * (Panel::kChunk / Block) * kTileRows;
    for (const int end = std::min(waiting_end, waiting_row + count); waiting_row < end;
         ++waiting_row) {
      const size_t r = waiting_row;
      UNROLL for (int v = 0; v < 2; ++v) {
        I dot = dots[0][v].rows[r % kAmxRows];
        if constexpr (kPlanes == 2) dot = (I)((U)dot + ((U)dots[1][v].rows[r % kAmxRows] << 8));
        sums[r][v] = Panel::add(sums[r][v], dot, scales[waiting_chunk % 2][v],
                                block[r / kTileRows * kTileRows * blocks + r % kTileRows]);
      }
    }
  };

  constexpr int kPrefetchBytes = 64 * kPrefetchedPages;
  const int step_bytes = ceil_div(Panel::bytes(m), all_steps * ceil_div(rows, kAmxRows));
  const uint8_t *due = panel.position(), *prefetched = due;
  // With one tile of rows and no floats to add, the sums can stay in their registers.
  const bool resident = std::is_same_v<typename Panel::Sum, I> && rows <= kAmxRows;
  for (int chunk = 0; chunk * kSteps < all_steps; ++chunk) {
    const int steps = std::min(kSteps, all_steps - chunk * kSteps);
    const auto& block = x[chunk * (Panel::kChunk / Block) * kTileRows];
    panel.begin(scales[chunk % 2]);
    for (int step = 0; step < std::min(steps, kLead); ++step)
      panel.decode(step, block, weights[step]);
    for (int row = 0; row < rows; row += kAmxRows) {
      if (!chunk) prefetch_outputs(matmul, first_row + row, std::min(kAmxRows, rows - row), index);
      if (!chunk || !resident) {
        tile_zero<0>(), tile_zero<1>();
        if constexpr (kPlanes == 2) tile_zero<2>(), tile_zero<3>();
      }
      _Pragma("GCC unroll 1") for (int step = 0; step < steps; ++step) {
        if constexpr (kSteps > kLead)
          if (!row && step + kLead < steps)
            panel.decode(step + kLead, block, weights[step + kLead]);
        multiply_tiles(inputs[row / kAmxRows * all_steps + chunk * kSteps + step], weights[step]);
        for (due += step_bytes; prefetched < due; prefetched += kPrefetchBytes)
          prefetch_across_pages<kPrefetchedPages>(prefetched);
        add_waiting(ceil_div(kAmxRows, kSteps));
      }
      if (resident && (chunk + 1) * kSteps < all_steps) break;
      add_waiting(kAmxRows);
      tile_store<0>(dots[0][0]), tile_store<1>(dots[0][1]);
      if constexpr (kPlanes == 2) tile_store<2>(dots[1][0]), tile_store<3>(dots[1][1]);
      waiting_row = row, waiting_end = std::min(rows, row + kAmxRows), waiting_chunk = chunk;
    }
  }
  add_waiting(kAmxRows);
  store_rows(matmul, first_row, rows, index, sums, row_scales<Block>(matmul) + first_row);
}

template <Storage Kind, int Block, auto quantize>
MatmulKernel amx_kernel(const Matrix& m) {
  const auto run = [](const Matmul& matmul, const MatmulTask& task) {
    [[maybe_unused]] const AmxScope scope;
    for (int panel = task.first_panel; panel < task.end_panel; ++panel)
      amx_panel<Kind, Block>(matmul, task.first_row, task.rows, panel);
  };
  return {.prepare = quantize_row_to_tiles<Block, quantize>,
          .run = run,
          .row_bytes = input_row_bytes<Block>(m) + m.depth,
          .panel_bytes = PackedPanel<Kind, Block>::bytes(m),
          .max_rows = kBandRows,
          .tile_rows = kAmxRows};
}

}  // namespace
}  // namespace shardline
