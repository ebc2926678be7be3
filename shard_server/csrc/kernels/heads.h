// What happens to queries, keys and values in place, before attention.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

INLINE float sum_of_squares(const float* x, int count) {
  F sums{};
  for (int i = 0; i < count; i += kLanes) {
    const F value = load_some(x + i, count - i);
    sums = fmadd(value, value, sums);
  }
  return sum_lanes(sums);
}

void squares(ThreadPool& pool, const Squares& op, int rows) {
  for_rows(pool, rows, op.stride / 2 + 1, [&](size_t row) {
    const float* x = op.qkv + row * op.stride;
    op.out[2 * row] = sum_of_squares(x, op.queries) * op.query_share;
    op.out[2 * row + 1] = sum_of_squares(x + op.first_key, op.keys) * op.key_share;
  });
}

void head_norm(ThreadPool& pool, const HeadNorm& op, int rows) {
  const int size = op.head_size;
  for_rows(pool, rows, op.heads * size, [&](size_t row) {
    for (int head = 0; head < op.heads; ++head) {
      float* x = op.qkv + row * op.stride + head * size;
      const float mean =
          op.means ? op.means[2 * row + (head >= op.query_heads)] : sum_of_squares(x, size) / size;
      const float scale = 1 / std::sqrt(mean + op.eps);
      for (int i = 0; i < size; i += kLanes) {
        const F weight = load_some(op.weight + head * size + i, size - i);
        store_some(x + i, load_some(x + i, size - i) * scale * weight, size - i);
      }
    }
  });
}

void rope_row(const Rope& op, size_t row) {
  const int half = op.half;
  const float* angles = op.table + size_t(op.positions[row]) * 2 * half;
  for (int head = 0; head < op.heads; ++head) {
    float* x = op.x + row * op.stride + head * op.head_size;
    for (int i = 0; i < half; i += kLanes) {
      const F cos = load_some(angles + i, half - i), sin = load_some(angles + half + i, half - i);
      const F a = load_some(x + i, half - i), b = load_some(x + half + i, half - i);
      store_some(x + i, a * cos - b * sin, half - i);
      store_some(x + half + i, b * cos + a * sin, half - i);
    }
  }
}

void rope(ThreadPool& pool, const Rope& op, int rows) {
  for_rows(pool, rows, op.heads * op.head_size, [&](size_t row) { rope_row(op, row); });
}

void hadamard(ThreadPool& pool, const Hadamard& op, int rows) {
  const float scale = 1 / std::sqrt(float(op.size));
  for_rows(pool, rows, op.width, [&](size_t row) {
    float* x = op.x + row * op.width;
    for (int i = 0; i < op.width; i += kLanes) {
      F value = load(x + i) * scale;
      UNROLL for (int gap = 1; gap < kLanes; gap *= 2) {
        F other;
        UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = value[lane ^ gap];
        value = other + ((lane_index() & gap) ? -value : value);
      }
      store(x + i, value);
    }
    for (int gap = kLanes; gap < op.size; gap *= 2)
      for (int i = 0; i < op.width; i += kLanes) {
        if (i & gap) continue;
        const F a = load(x + i), b = load(x + i + gap);
        store(x + i, a + b);
        store(x + i + gap, a - b);
      }
  });
}

}  // namespace
}  // namespace shardline
