// What the matrix products of every type share.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// How far ahead of a stream of weights to prefetch, in bytes.
constexpr int kPrefetchDistance = 2048;

struct Product {
  const Matrix* weight;
  const float* x;  // [rows, weight->inputs]
  float* out;      // [rows, out_stride]
  int out_stride, rows;
  void* inputs;  // x as Method::prepare leaves it
};

// How one type of weight is multiplied.
struct Method {
  void (*prepare)(const Product&, int row);  // null if x is read as it is
  void (*run)(const Product&, int first_row, int rows, int panel);
  size_t row_bytes, panel_bytes;  // of a prepared row, and of a panel's weights
  int band, tile;                 // the most rows for run(), and what it likes a multiple of
  int step;                       // panels that run() takes at once
};

// Not by memset, which becomes an instruction that takes some hundred cycles to start.
template <int Rows, int Vectors>
INLINE void clear(F (*sums)[Vectors]) {
  UNROLL for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = F{};
}

INLINE void store_output(const Product& p, size_t row, int column, F sum) {
  const Matrix& m = *p.weight;
  if (column >= m.outputs) return;
  sum *= m.unit;
  if (m.bias) sum += load(m.bias + column);
  store_some(p.out + row * p.out_stride + column, sum, m.outputs - column);
}

}  // namespace
}  // namespace shardline
