// What the matmul kernels of all storage types share.
//
// Weights are packed in panels of kPanel outputs, with one output in each SIMD lane. A tile is a
// few rows times one or two panels, and its sums stay in registers.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// How far ahead of a stream of weights to prefetch, in bytes.
constexpr int kPrefetchDistance = 2048;

// out = x @ weight.T + bias, for one packed matrix.
struct Matmul {
  const Matrix* weight;
  const float* x;  // [rows, weight->inputs]
  float* out;      // [rows, out_stride]
  int out_stride, rows;
  void* prepared;  // x, quantized by MatmulKernel::prepare
};

// The kernel for one storage type, and the sizes that work is divided by.
struct MatmulKernel {
  void (*prepare)(const Matmul&, int row);  // quantizes one row of x; null if x is read as floats
  void (*run)(const Matmul&, int first_row, int rows, int panel);
  size_t row_bytes, panel_bytes;  // of a prepared row, and of a panel's weights
  int max_rows;                   // for one call of run()
  int tile_rows;                  // run() is fastest on a multiple of this
  int panels_per_call;
};

// Zeroes the sums. A memset would become `rep stos`, which takes about a hundred cycles to start.
template <int Rows, int Vectors, class Sum>
INLINE void clear(Sum (*sums)[Vectors]) {
  UNROLL for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Sum{};
}

// Applies the global scale and the bias, and stores the columns that are not padding.
INLINE void store_output(const Matmul& matmul, size_t row, int column, F sum) {
  const Matrix& m = *matmul.weight;
  if (column >= m.outputs) return;
  sum *= m.global_scale;
  if (m.bias) sum += load(m.bias + column);
  store_n(matmul.out + row * matmul.out_stride + column, sum, m.outputs - column);
}

}  // namespace
}  // namespace shardline
