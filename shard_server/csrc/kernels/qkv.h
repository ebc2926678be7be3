// What runs between the QKV projection and attention: the QK norm, RoPE, and the Hadamard rotation
// for an integer KV cache. A row is [query heads | key heads | value heads], changed in place.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

INLINE float sum_of_squares(const float* x, int count) {
  F sums{};
  for (int i = 0; i < count; i += kLanes) {
    const F value = load_n(x + i, count - i);
    sums = fmadd(value, value, sums);
  }
  return sum_lanes(sums);
}

void mean_squares(ThreadPool& pool, const MeanSquares& op, int rows) {
  for_rows(pool, rows, op.stride / 2 + 1, [&](size_t row) {
    const float* x = op.qkv + row * op.stride;
    op.out[2 * row] = sum_of_squares(x, op.query_width) * op.query_scale;
    op.out[2 * row + 1] = sum_of_squares(x + op.key_start, op.key_width) * op.key_scale;
  });
}

void qk_norm(ThreadPool& pool, const QkNorm& op, int rows) {
  const int size = op.head_size;
  for_rows(pool, rows, op.heads * size, [&](size_t row) {
    for (int head = 0; head < op.heads; ++head) {
      float* x = op.qkv + row * op.stride + head * size;
      const float mean =
          op.means ? op.means[2 * row + (head >= op.query_heads)] : sum_of_squares(x, size) / size;
      const float scale = 1 / std::sqrt(mean + op.eps);
      for (int i = 0; i < size; i += kLanes) {
        const F weight = load_n(op.weight + head * size + i, size - i);
        store_n(x + i, load_n(x + i, size - i) * scale * weight, size - i);
      }
    }
  });
}

INLINE void rope_head(const Rope& op, size_t row, float* x) {
  const int half = op.half;
  const float* angles = op.table + size_t(op.positions[row]) * 2 * half;
  for (int i = 0; i < half; i += kLanes) {
    const F cos = load_n(angles + i, half - i), sin = load_n(angles + half + i, half - i);
    const F a = load_n(x + i, half - i), b = load_n(x + half + i, half - i);
    store_n(x + i, a * cos - b * sin, half - i);
    store_n(x + half + i, b * cos + a * sin, half - i);
  }
}

void rope(ThreadPool& pool, const Rope& op, int rows) {
  for_rows(pool, rows, op.heads * op.head_size, [&](size_t row) {
    for (int head = 0; head < op.heads; ++head)
      rope_head(op, row, op.x + row * op.stride + head * op.head_size);
  });
}

}  // namespace
}  // namespace shardline
