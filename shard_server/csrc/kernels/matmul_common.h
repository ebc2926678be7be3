// What the matmul kernels of all storage types share.
//
// Weights are packed in panels of kPanel outputs, with one output in each SIMD lane. A tile is a
// few rows times one or two panels, and its sums stay in registers.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// How far ahead of a stream of weights to prefetch, in bytes.
constexpr int kPrefetchDistance = 1024;

// A core reads memory faster in several streams than in one. Called for every Lines cache lines of
// one stream, this prefetches the next 32 KiB into the L2 cache as eight, a line of each page in
// turn.
constexpr int kPrefetchedPages = 8;
template <int Lines = 1>
INLINE void prefetch_across_pages(const void* position) {
  constexpr uintptr_t kPage = 4096, kWindow = kPrefetchedPages * kPage;
  const uintptr_t at = uintptr_t(position), line = at % kWindow / (64 * Lines) * Lines;
  const uintptr_t ahead =
      (at / kWindow + 1) * kWindow + line % kPrefetchedPages * kPage + line / kPrefetchedPages * 64;
  UNROLL for (int i = 0; i < Lines; ++i) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + i * kPage), 0, 2);
  }
}

// For a panel with short blocks, a kernel makes the streams itself (see Streams).
constexpr bool has_short_blocks(int block_bytes) { return block_bytes <= 40 * kPanel; }

// Call this for each cache line of a panel.
template <int BlockBytes>
INLINE void prefetch_weights(const uint8_t* position) {
  __builtin_prefetch(position + kPrefetchDistance);
  if (!has_short_blocks(BlockBytes)) prefetch_across_pages(position);
}

// out = x @ weight.T + bias, for one packed matrix.
struct Matmul {
  const Matrix* weight;
  const float* x;  // [rows, weight->inputs]
  float* out;      // [rows, out_stride]
  int out_stride, rows;
  void* prepared;  // x, quantized by MatmulKernel::prepare
};

// For a few rows, the panels before `end` are cut into strips of `gap`. A task takes the same
// panels of every strip, in turns of a block or two. On AMD that is faster than
// prefetch_across_pages.
struct Streams {
  int gap, end;
};
constexpr int kMaxStreams = 4;

struct MatmulTask {
  int first_row, rows, first_panel, end_panel;
  Streams streams;
};

// The kernel for one storage type, and the sizes that work is divided by.
struct MatmulKernel {
  void (*prepare)(const Matmul&, int row);  // quantizes one row of x; null if x is read as floats
  void (*run)(const Matmul&, const MatmulTask&);
  size_t row_bytes, panel_bytes;  // of a prepared row, and of a panel's weights
  int max_rows;                   // of a task
  int tile_rows;                  // rows are padded to a multiple of this
  int tile_panels = 1;            // and panels of this
  int max_streamed_rows = 0;      // with more, there is one stream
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
