// Quantizes a product's input to int8, with a scale for each block of a row.
#pragma once

#include "panels.h"

namespace shardline {
namespace {

constexpr int kTileRows = 4;

// Stored as [row / kTileRows][block][row % kTileRows], so that a tile reads one stream. After all
// blocks comes each row's unit, of which their scales are whole multiples.
template <int Block>  // in bytes
struct InputBlock {
  int8_t values[Block];
  Multiple scale;
  float sum;  // of the values times the scale: what a weight's offset multiplies
};

template <int Block>
float* row_units(const Product& p) {
  const size_t blocks = size_t(round_up(p.rows, kTileRows)) * (p.weight->depth / p.weight->block);
  return reinterpret_cast<float*>(static_cast<InputBlock<Block>*>(p.inputs) + blocks);
}

template <int Block>
void quantize_row(const Product& p, int row) {
  const Matrix& m = *p.weight;
  const int blocks = m.depth / Block;
  const float* x = p.x + size_t(row) * m.inputs;
  const int padded = round_up(blocks, kLanes);
  float* scales =
      static_cast<float*>(scratch(Scratch::task, (2 * padded + m.depth) * sizeof(float)));
  float *inverses = scales + padded, *gathered = inverses + padded;
  if (m.gather) {
    for (int k = 0; k < m.depth; ++k) gathered[k] = m.gather[k] < 0 ? 0 : x[m.gather[k]];
    x = gathered;
  }

  // Compared as integers, a NaN is the largest of all, and so reaches the unit.
  I row_peaks{};
  store(scales + padded - kLanes, F{});
  for (int b = 0; b < blocks; ++b) {
    I peaks{};
    UNROLL for (int i = 0; i < Block; i += kLanes) peaks =
        kMax(peaks, (I)abs(load(x + b * Block + i)));
    write(scales + b, reduce(peaks, kMax));
    row_peaks = kMax(row_peaks, peaks);
  }
  const float peak = std::max(std::bit_cast<float>(reduce(row_peaks, kMax)), 1e-30f);
  const float unit = row_units<Block>(p)[row] = peak * (1.f / 127 / Multiple::kMost);
  for (int b = 0; b < blocks; b += kLanes) {
    const F least = load(scales + b) * (Multiple::kMost / peak);
    const F scale = min(nearest(least + 0.51f), splat(Multiple::kMost));  // up, so that all fits
    store(scales + b, scale);
    store(inverses + b, 1.f / (scale * unit));
  }

  auto* out = static_cast<InputBlock<Block>*>(p.inputs) +
              size_t(row / kTileRows * kTileRows) * blocks + row % kTileRows;
  for (int b = 0; b < blocks; ++b, out += kTileRows) {
    F sums{};
    UNROLL for (int i = 0; i < Block; i += kLanes) {
      const F shifted = fmadd(load(x + b * Block + i), splat(inverses[b]), splat(kRounder));
      to_bytes(out->values + i, (I)shifted);
      sums += shifted - kRounder;
    }
    out->scale = Multiple(scales[b]);
    out->sum = sum_lanes(sums) * scales[b];
  }
}

}  // namespace
}  // namespace shardline
