// Quantizes a matmul's input to int8, symmetrically and with a scale for each block of a row, like
// llama.cpp's Q8_1. A block's scale is a 15-bit integer times the row's float scale.
#pragma once

#include "matmul_common.h"

namespace shardline {
namespace {

// The rows of an integer tile.
constexpr int kTileRows = 4;

// One block of one row. Blocks are stored as [row / kTileRows][block][row % kTileRows], so that a
// tile reads one stream. The rows' float scales follow the last block.
template <int Block>  // the size of `values`, in bytes
struct InputBlock {
  int8_t values[Block];
  IntegerScale scale;
  union {
    float sum;      // sum(values) * scale, which the weights' offset multiplies
    int32_t start;  // what each dot product starts from, for weights that have no offset
  };
};

template <int Block>
size_t input_row_bytes(const Matrix& m) {
  return m.depth / m.activation_block * sizeof(InputBlock<Block>) + sizeof(float);
}

template <int Block>
float* row_scales(const Matmul& matmul) {
  const size_t blocks = size_t(round_up(matmul.rows, kTileRows)) *
                        (matmul.weight->depth / matmul.weight->activation_block);
  return reinterpret_cast<float*>(static_cast<InputBlock<Block>*>(matmul.prepared) + blocks);
}

template <int Block>
InputBlock<Block>* first_block(const Matmul& matmul, int row) {
  const size_t blocks = matmul.weight->depth / matmul.weight->activation_block;
  return static_cast<InputBlock<Block>*>(matmul.prepared) + row / kTileRows * kTileRows * blocks +
         row % kTileRows;
}

// What cancels a bias in the codes of a dot product. `sums` adds up to the sum of the inputs, with
// input i in lane i % kLanes. Where a lane has two 16-bit sums, each gets a start of its own.
template <int Sums>
INLINE int32_t dot_start(F sums, int bias) {
  const I terms = (I)((U)(sums + kRounder) - (U)splat(kRounder));
  if constexpr (Sums == 1) return -uint32_t(bias) * reduce((U)terms, kSum);
  const I second = terms & ((lane_index() & 2) != 0);
  const uint32_t low = reduce((U)(terms - second), kSum), high = reduce((U)second, kSum);
  return uint16_t(-bias * low) | -bias * high << 16;
}

// With Sums, blocks get the `start` for codes with this Bias. Otherwise they get their `sum`.
template <int Block, int Sums = 0, int Bias = 0>
void quantize_row(const Matmul& matmul, int row) {
  const Matrix& m = *matmul.weight;
  const int blocks = m.depth / Block;
  const float* x = matmul.x + size_t(row) * m.inputs;
  const int padded = round_up(blocks, kLanes);
  float* scales =
      static_cast<float*>(scratch(Scratch::task, (2 * padded + m.depth) * sizeof(float)));
  float *inverses = scales + padded, *gathered = inverses + padded;
  if (m.gather) {
    for (int k = 0; k < m.depth; ++k) gathered[k] = m.gather[k] < 0 ? 0 : x[m.gather[k]];
    x = gathered;
  }

  // Magnitudes are compared as integers. A NaN is then the largest, so it reaches the row's scale
  // and spoils the row's outputs.
  I row_maxima{};
  store(scales + padded - kLanes, F{});
  for (int b = 0; b < blocks; ++b) {
    I maxima{};
    UNROLL for (int i = 0; i < Block; i += kLanes) maxima =
        kMax(maxima, (I)abs(load(x + b * Block + i)));
    write(scales + b, reduce(maxima, kMax));
    row_maxima = kMax(row_maxima, maxima);
  }
  const float absmax = std::max(std::bit_cast<float>(reduce(row_maxima, kMax)), 1e-30f);
  const float row_scale = row_scales<Block>(matmul)[row] =
      absmax * (1.f / 127 / IntegerScale::kMaxValue);
  for (int b = 0; b < blocks; b += kLanes) {
    const F exact = load(scales + b) * (IntegerScale::kMaxValue / absmax);
    // Round the scale up, so that every value fits int8.
    const F scale = min(nearest(exact + 0.51f), splat(IntegerScale::kMaxValue));
    store(scales + b, scale);
    store(inverses + b, 1.f / (scale * row_scale));
  }

  auto* out = first_block<Block>(matmul, row);
  for (int b = 0; b < blocks; ++b, out += kTileRows) {
    F sums{};
    UNROLL for (int i = 0; i < Block; i += kLanes) {
      const F shifted = fmadd(load(x + b * Block + i), splat(inverses[b]), splat(kRounder));
      to_u8(out->values + i, (I)shifted);
      sums += shifted - kRounder;
    }
    out->scale = IntegerScale(scales[b]);
    if constexpr (Sums)
      out->start = dot_start<Sums>(sums, Bias);
    else
      out->sum = sum_lanes(sums) * scales[b];
  }
}

}  // namespace
}  // namespace shardline
