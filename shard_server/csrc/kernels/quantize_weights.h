// Rounds rows of float weights to the codes of a RotatedWeight (weights/rotated.py) at load time.
// ops/reference/quantize.py is the same search in torch.
#pragma once

#include "rotated_panel.h"

namespace shardline {
namespace {

// The codes that a block's largest weight is tried at. From 8.5 on, it is clipped.
constexpr float kFirstPeak = 6.8f, kPeakStep = 0.15f;
constexpr int kPeaks = 20;

// Each lane has one sub-block, in units of the row's scale. This replaces the weights by their
// codes, and gives the sub-scales with the least squared error.
INLINE F quantize_blocks(F (&x)[kSubBlock]) {
  F high = x[0], low = x[0];
  UNROLL for (F value : x) high = max(high, value), low = min(low, value);
  // A sub-scale's sign puts the largest weight on the side that has 8 codes, not 7.
  const F extreme = high > -low ? high : low;
  const auto inverse_of = [](F sub_scale) { return 1.f / (sub_scale != 0 ? sub_scale : splat(1)); };
  const auto code = [](F value, F inverse) {
    return clamp(fmadd(value, inverse, splat(kRounder)) - kRounder, -8, 7);
  };

  F best{}, least_error = splat(kInfinity);
  for (int trial = 0; trial < kPeaks; ++trial) {
    const F sub_scale = nearest(extreme * (-1 / (kFirstPeak + kPeakStep * trial)));
    const F inverse = inverse_of(sub_scale);
    F error{};
    UNROLL for (F value : x) {
      const F difference = fmadd(code(value, inverse), sub_scale, -value);
      error = fmadd(difference, difference, error);
    }
    best = error < least_error ? sub_scale : best, least_error = min(error, least_error);
  }
  UNROLL for (F& value : x) value = code(value, inverse_of(best)) + 8.f;
  return best;
}

void quantize(ThreadPool& pool, const Quantize& op, int rows) {
  const int depth = round_up(op.inputs, kRotation), blocks = depth / kSubBlock;
  // No row of int8 activations can then overflow an int32 sum.
  const int max_sub_scale = std::min(127, INT32_MAX / (8 * 127) / depth);
  for_rows(pool, rows, depth, [&](size_t row) {
    float* rotated = static_cast<float*>(scratch(Scratch::task, depth * sizeof(float)));
    const float largest =
        rotate_row(op.weights + row * op.inputs, op.smoothing, op.inputs, rotated);
    const float scale = op.scales[row] = largest / (kFirstPeak * max_sub_scale);
    for (int first = 0; first < blocks; first += kLanes) {
      const int lanes = std::min(kLanes, blocks - first);
      F x[kSubBlock] = {};
      for (int lane = 0; lane < lanes; ++lane)
        UNROLL for (int i = 0; i < kSubBlock; ++i) x[i][lane] =
            rotated[(first + lane) * kSubBlock + i];
      UNROLL for (F& value : x) value *= 1 / scale;
      const I sub_scales = __builtin_convertvector(quantize_blocks(x), I);
      U words[kSubBlock / 8] = {};
      UNROLL for (int i = 0; i < kSubBlock; ++i) words[i / 8] |=
          (U) __builtin_convertvector(x[i], I) << (i % 4 * 8 + i / 4 % 2 * 4);
      for (int lane = 0; lane < lanes; ++lane) {
        const size_t block = row * blocks + first + lane;
        op.sub_scales[block] = sub_scales[lane];
        op.codes[2 * block] = words[0][lane], op.codes[2 * block + 1] = words[1][lane];
      }
    }
  });
}

}  // namespace
}  // namespace shardline
