// Quantizes float weights at load time. For each group it searches for the scale and zero point
// with the least weighted squared error, as llama.cpp does for its K-quants. Each SIMD lane works
// on a different group. ops/reference/quantize.py is the same search in torch.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

constexpr int kMaxGroupSize = 64;

// A candidate grid, weight ~ scale * code + offset, and its error.
struct Fit {
  F scale, offset, error;

  void improve(const Fit& other) {
    const I better = other.error < error;
    scale = better ? other.scale : scale;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
  }
};

// One group in each lane.
struct Groups {
  F x[kMaxGroupSize], importance[kMaxGroupSize];
  int size;
  float max_code, zero_step;

  INLINE F code(int i, F inverse, F shift) const {
    return nearest(clamp(fmadd(x[i], inverse, shift), 0, max_code));
  }

  // Rounds the weights to this grid, then fits a new scale and offset to those codes by weighted
  // least squares.
  Fit refit(F scale, F offset) const {
    const F inverse = 1.f / scale, shift = -offset * inverse;
    F w{}, wq{}, wqq{}, wx{}, wqx{}, wxx{};
    for (int i = 0; i < size; ++i) {
      const F q = code(i, inverse, shift), cq = importance[i] * q, cx = importance[i] * x[i];
      w += importance[i], wq += cq, wx += cx;
      wqq = fmadd(cq, q, wqq), wqx = fmadd(cq, x[i], wqx), wxx = fmadd(cx, x[i], wxx);
    }
    const F slope = (w * wqx - wq * wx) / (w * wqq - wq * wq), base = (wx - slope * wq) / w;
    const F error = wxx - slope * wqx - base * wx;
    return {slope, base, (slope > 0.f) & (slope < kInfinity) ? error : splat(kInfinity)};
  }

  // Rounds a grid to a float16 scale and an 8-bit zero point, and measures its error. The result's
  // `offset` is the zero point.
  Fit storable(F scale, F offset) const {
    Half half[kLanes];
    store(half, max(scale, splat(0x1p-24f)));
    scale = load(half);
    const F zero = nearest(clamp(-offset / (scale * zero_step), 0, 255));
    const F inverse = 1.f / scale, shift = zero * zero_step;
    F error{};
    for (int i = 0; i < size; ++i) {
      const F difference = (code(i, inverse, shift) - shift) * scale - x[i];
      error = fmadd(importance[i] * difference, difference, error);
    }
    return {scale, zero, error};
  }

  // Starts from the grid that spans the minimum and the maximum. With `clip`, it also tries others.
  Fit search(bool clip) const {
    F low{}, high{};
    for (int i = 0; i < size; ++i) low = min(low, x[i]), high = max(high, x[i]);
    const F step = (high - low) / max_code;
    Fit result = storable(step, low);
    if (!clip) return result;
    // Move each end of the range inwards or outwards by fractions of a step.
    constexpr float kMoves[] = {-0.3f, 0.f, 0.3f, 0.6f, 1.f};
    Fit best = {step, low, splat(kInfinity)};
    for (float below : kMoves)
      for (float above : kMoves)
        best.improve(refit(step * ((max_code - below - above) / max_code), low + step * below));
    for (int round = 0; round < 2; ++round) best.improve(refit(best.scale, best.offset));
    result.improve(storable(best.scale, best.offset));
    return result;
  }
};

void quantize(ThreadPool& pool, const Quantize& op, int count) {
  for_rows(pool, ceil_div(count, kLanes), kLanes * op.group_size, [&](size_t batch) {
    const size_t first = batch * kLanes;
    const int lanes = std::min<int>(kLanes, count - first);
    Groups groups;
    groups.size = op.group_size, groups.max_code = (1 << op.bits) - 1,
    groups.zero_step = op.zero_step;
    for (int lane = 0; lane < kLanes; ++lane) {
      const size_t group = first + std::min(lane, lanes - 1);
      const float* importance = op.importance + group % op.period * op.group_size;
      for (int i = 0; i < op.group_size; ++i)
        groups.x[i][lane] = op.weights[group * op.group_size + i],
        groups.importance[i][lane] = importance[i];
    }
    const Fit fit = groups.search(op.bits < 8);
    const F inverse = 1.f / fit.scale, shift = fit.offset * op.zero_step;
    for (int i = 0; i < op.group_size; ++i) {
      const I codes = (I)(groups.code(i, inverse, shift) + kRounder);
      for (int lane = 0; lane < lanes; ++lane)
        op.codes[(first + lane) * op.group_size + i] = codes[lane];
    }
    for (int lane = 0; lane < lanes; ++lane) {
      op.scales[first + lane] = fit.scale[lane];
      op.zeros[first + lane] = ((I)(fit.offset + kRounder))[lane];
    }
  });
}

}  // namespace
}  // namespace shardline
