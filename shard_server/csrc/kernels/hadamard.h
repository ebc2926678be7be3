// The fast Walsh-Hadamard transform: first the butterflies within a vector, then those between.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

INLINE F butterflies_within(F x) {
  UNROLL for (int gap = 1; gap < kLanes; gap *= 2) {
    F other;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ gap];
    x = other + (F)((I)x ^ (((lane_index() & gap) != 0) & INT32_MIN));
  }
  return x;
}

INLINE void butterfly(F& a, F& b) {
  const F difference = a - b;
  a += b, b = difference;
}

void hadamard(ThreadPool& pool, const Hadamard& op, int rows) {
  const float scale = 1 / std::sqrt(float(op.size));
  for_rows(pool, rows, op.width, [&](size_t row) {
    float* x = op.x + row * op.stride;
    for (int i = 0; i < op.width; i += kLanes)
      store(x + i, butterflies_within(load(x + i) * scale));
    for (int gap = kLanes; gap < op.size; gap *= 2)
      for (int i = 0; i < op.width; i += kLanes) {
        if (i & gap) continue;
        F a = load(x + i), b = load(x + i + gap);
        butterfly(a, b);
        store(x + i, a), store(x + i + gap, b);
      }
  });
}

}  // namespace
}  // namespace shardline
