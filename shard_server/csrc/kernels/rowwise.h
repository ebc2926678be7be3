// Kernels that take each row [width] by itself: the norms, the activations and the like. A
// matmul calls compute_row or compute_columns directly when it has absorbed a norm or an
// activation.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

void compute_row(const AddNorm op, size_t row) {
  const int width = op.width;
  float* x = op.residual + row * width;
  F sums{}, squares{};
  for (int i = 0; i < width; i += kLanes) {
    F value = load_n(x + i, width - i);
    if (op.delta) value += load_n(op.delta + row * width + i, width - i);
    store_n(x + i, value, width - i);
    sums += value;
  }
  const float mean = op.layer_norm ? sum_lanes(sums) / width : 0;
  for (int i = 0; i < width; i += kLanes) {
    const F value = load_n(x + i, width - i, mean) - mean;
    squares = fmadd(value, value, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + op.eps);
  for (int i = 0; i < width; i += kLanes) {
    F value = (load_n(x + i, width - i) - mean) * scale * load_n(op.weight + i, width - i);
    if (op.bias) value += load_n(op.bias + i, width - i);
    store_n(op.out + row * width + i, value, width - i);
  }
}

void add_norm(ThreadPool& pool, const AddNorm& op, int rows) {
  for_rows(pool, rows, op.width, [&](size_t row) { compute_row(op, row); });
}

// The exact GELU. The normal distribution's tail comes from Abramowitz and Stegun 7.1.26, which is
// accurate to 1e-7.
INLINE F gelu(F x) {
  const F z = abs(x) * 0.70710678f, t = 1.f / fmadd(z, splat(0.3275911f), splat(1));
  F series = splat(1.061405429f);
  UNROLL for (float c : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fmadd(series, t, splat(c));
  }
  const F tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

template <class Function>
void activate_with(const Activate op, size_t row, int first, int end, Function function) {
  const int width = op.width;
  const float* x = op.x + row * op.stride;
  float* out = op.out + row * width;
  for (int i = first; i < end; i += kLanes) {
    F value = function(op.broadcast ? splat(*x) : load_n(x + i, width - i));
    if (op.up) {
      const F up = load_n(op.up + row * op.up_stride + i, width - i);
      value *= op.kind == Activation::clamped_silu ? clamp(up, -7, 7) + 1.f : up;
    }
    if (op.gain) value *= load_n(op.gain + i, width - i);
    store_n(out + i, value, width - i);
  }
}

void compute_columns(const Activate& op, size_t row, int first, int end) {
  switch (op.kind) {
    case Activation::silu:
      return activate_with(op, row, first, end, [](F x) { return times_sigmoid(x, x); });
    case Activation::gelu:
      return activate_with(op, row, first, end, [](F x) { return gelu(x); });
    case Activation::gelu_tanh:
      return activate_with(op, row, first, end, [](F x) {
        return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
      });
    case Activation::clamped_silu:
      return activate_with(op, row, first, end, [](F x) {
        x = min(splat(7), x);
        return times_sigmoid(x, 1.702f * x);
      });
    case Activation::relu:
      return activate_with(op, row, first, end, [](F x) { return max(F{}, x); });
    case Activation::relu2:
      return activate_with(op, row, first, end, [](F x) { return max(F{}, x) * x; });
    case Activation::sigmoid:
      return activate_with(op, row, first, end, [](F x) { return times_sigmoid(splat(1), x); });
  }
}

void activate(ThreadPool& pool, const Activate& op, int rows) {
  for_rows(pool, rows, 2 * op.width, [&](size_t row) { compute_columns(op, row, 0, op.width); });
}

void add(ThreadPool& pool, const Add& op, int rows) {
  for_rows(pool, rows, op.width / 2 + 1, [&](size_t row) {
    float* x = op.x + row * op.width;
    const float* y = op.y + row * op.width;
    for (int i = 0; i < op.width; ++i) x[i] += y[i];
  });
}

void put_rows(ThreadPool& pool, const PutRows& op, int rows) {
  for_rows(pool, rows, op.width / 2 + 1, [&](size_t row) {
    if (op.index[row] < 0) return;
    float* x = op.x + row * op.width;
    const float* y = op.source + size_t(op.index[row]) * op.source_stride;
    if (op.add)
      for (int i = 0; i < op.width; ++i) x[i] += y[i];
    else
      std::copy_n(y, op.width, x);
  });
}

void clamp_rows(ThreadPool& pool, const Clamp& op, int rows) {
  for_rows(pool, rows, op.width / 2 + 1, [&](size_t row) {
    float* x = op.x + row * op.width;
    for (int i = 0; i < op.width; i += kLanes) {
      const int left = op.width - i;
      const F raised = max(load_n(op.low + i, left), load_n(x + i, left));
      store_n(x + i, min(load_n(op.high + i, left), raised), left);
    }
  });
}

void scale_rows(ThreadPool& pool, const Scale& op, int rows) {
  for_rows(pool, rows, op.width / 2 + 1, [&](size_t row) {
    float* x = op.x + row * op.width;
    const float factor = op.factor;
    for (int i = 0; i < op.width; ++i) x[i] *= factor;
  });
}

void soft_cap(ThreadPool& pool, const SoftCap& op, int rows) {
  for_rows(pool, rows, op.width, [&](size_t row) {
    float* x = op.x + row * op.width;
    for (int i = 0; i < op.width; i += kLanes)
      store_n(x + i, capped(load_n(x + i, op.width - i), op.cap), op.width - i);
  });
}

}  // namespace
}  // namespace shardline
