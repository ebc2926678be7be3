// Quantizes float weights, one group per lane. ops/reference/quantize.py is the same search.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

constexpr int kLargestGroup = 64;

// weight ~ scale * code + offset
struct Fit {
  F scale, offset, error;

  void improve(const Fit& other) {
    const I better = other.error < error;
    scale = better ? other.scale : scale;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
  }
};

struct Groups {
  F x[kLargestGroup], cost[kLargestGroup];
  int size;
  float top, zero_step;

  INLINE F code(int i, F inverse, F shift) const {
    return nearest(clamp(fmadd(x[i], inverse, shift), 0, top));
  }

  // Rounds with this grid, then fits the line through the codes by weighted least squares.
  Fit refit(F scale, F offset) const {
    const F inverse = 1.f / scale, shift = -offset * inverse;
    F w{}, wq{}, wqq{}, wx{}, wqx{}, wxx{};
    for (int i = 0; i < size; ++i) {
      const F q = code(i, inverse, shift), cq = cost[i] * q, cx = cost[i] * x[i];
      w += cost[i], wq += cq, wx += cx;
      wqq = fmadd(cq, q, wqq), wqx = fmadd(cq, x[i], wqx), wxx = fmadd(cx, x[i], wxx);
    }
    const F slope = (w * wqx - wq * wx) / (w * wqq - wq * wq), base = (wx - slope * wq) / w;
    const F error = wxx - slope * wqx - base * wx;
    return {slope, base, (slope > 0.f) & (slope < kInfinity) ? error : splat(kInfinity)};
  }

  // The nearest grid that can be stored, and its true error. Its offset is the zero point.
  Fit stored(F scale, F offset) const {
    Half half[kLanes];
    store(half, max(scale, splat(0x1p-24f)));
    scale = load(half);
    const F zero = nearest(clamp(-offset / (scale * zero_step), 0, 255));
    const F inverse = 1.f / scale, shift = zero * zero_step;
    F error{};
    for (int i = 0; i < size; ++i) {
      const F miss = (code(i, inverse, shift) - shift) * scale - x[i];
      error = fmadd(cost[i] * miss, miss, error);
    }
    return {scale, zero, error};
  }

  Fit search(bool clip) const {
    F low{}, high{};
    for (int i = 0; i < size; ++i) low = min(low, x[i]), high = max(high, x[i]);
    const F step = (high - low) / top;
    Fit result = stored(step, low);
    if (!clip) return result;
    // Move each end of the range inwards or outwards by parts of a step.
    constexpr float kMoves[] = {-0.3f, 0.f, 0.3f, 0.6f, 1.f};
    Fit best = {step, low, splat(kInfinity)};
    for (float below : kMoves)
      for (float above : kMoves)
        best.improve(refit(step * ((top - below - above) / top), low + step * below));
    for (int turn = 0; turn < 2; ++turn) best.improve(refit(best.scale, best.offset));
    result.improve(stored(best.scale, best.offset));
    return result;
  }
};

void quantize(ThreadPool& pool, const Quantize& op, int count) {
  for_rows(pool, ceil_div(count, kLanes), kLanes * op.group, [&](size_t batch) {
    const size_t first = batch * kLanes;
    const int lanes = std::min<int>(kLanes, count - first);
    Groups groups;
    groups.size = op.group, groups.top = (1 << op.bits) - 1, groups.zero_step = op.zero_step;
    for (int lane = 0; lane < kLanes; ++lane) {
      const size_t group = first + std::min(lane, lanes - 1);
      const float* cost = op.importance + group % op.period * op.group;
      for (int i = 0; i < op.group; ++i)
        groups.x[i][lane] = op.weights[group * op.group + i], groups.cost[i][lane] = cost[i];
    }
    const Fit fit = groups.search(op.bits < 8);
    const F inverse = 1.f / fit.scale, shift = fit.offset * op.zero_step;
    for (int i = 0; i < op.group; ++i) {
      const I codes = (I)(groups.code(i, inverse, shift) + kRounder);
      for (int lane = 0; lane < lanes; ++lane)
        op.codes[(first + lane) * op.group + i] = codes[lane];
    }
    for (int lane = 0; lane < lanes; ++lane) {
      op.scales[first + lane] = fit.scale[lane];
      op.zeros[first + lane] = ((I)(fit.offset + kRounder))[lane];
    }
  });
}

}  // namespace
}  // namespace shardline
