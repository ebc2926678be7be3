// GGUF's K-quants. In a super-block of 256 inputs, a weight is
//
//   scale * sub-scale * (code - middle code)   or   scale * sub-scale * code + min_scale * min
//
// where only the two scales are floats. The activations have one scale for a super-block too, so
// its dot product is an exact integer. The kernel takes two sub-blocks at a time, which is a step.
// ops/cpu/super_blocks.py describes the bytes.
#pragma once

#include <array>

#include "quantize_inputs.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

// The 16-bit sums of a step take this many vectors.
constexpr int kSumsPerStep = 2 / kSumsPerLane;

// A shard's inputs may start and end inside a super-block. This gives the place of the first.
INLINE int skipped_inputs(const Matrix& m) { return kSuperBlock - m.first_group_size; }

template <>
struct InputBlock<kSuperBlock> {
  // Where a lane has two sums, a step's sub-blocks take turns, two inputs at a time.
  int8_t values[kSuperBlock];
  // With mins, each step has the sums of its two sub-blocks as int16. Without, this is what each
  // dot product starts from: minus the middle code times its inputs.
  int32_t sums[8 * kSumsPerStep];
  float scale;
  uint16_t first_step, end_step;  // the steps that have inputs
};

template <Storage Kind>
  requires(has_super_blocks(Kind))
struct PackedPanel<Kind, kSuperBlock> {
  static constexpr SuperBlockFormat kFormat = super_block_format(Kind);
  static constexpr int kStep = 2 * kFormat.sub_block, kSteps = kSuperBlock / kStep,
                       kFields = kFormat.fields();
  static constexpr int kHeaderBytes = kFormat.header_bytes() * kPanel,
                       kRunBytes = plane_bytes(32, kFormat.bits),
                       kStepBytes = plane_bytes(kStep, kFormat.bits),
                       kBlockBytes = kHeaderBytes + kSteps * kStepBytes;
  static constexpr Codes kCodes = Codes::narrow;
  static constexpr int kMiddle = kFormat.has_mins ? 0 : 1 << (kFormat.bits - 1);
  static constexpr int kQuadsPerSum = kStep / 4 / kSumsPerStep;
  using Sum = F;
  struct Scale {
    static constexpr int kMinPairs = kFormat.has_mins ? kSteps : 0;
    F scale, min_scale;
    I pairs[kFields / 2];  // each step's two sub-scales as int16, then its two mins
  };

  static size_t bytes(const Matrix& m) {
    const int steps = ceil_div(skipped_inputs(m) + m.inputs, kStep) - skipped_inputs(m) / kStep;
    return size_t(m.depth / kSuperBlock) * kHeaderBytes + size_t(steps) * kStepBytes;
  }

  PackedPanel(const Matrix& m, int panel)
      : header_(m.data + panel * bytes(m)),
        codes_(header_ + kHeaderBytes - skipped_inputs(m) / kStep * kStepBytes) {}

  const uint8_t* position() const { return header_; }

  template <bool Prefetches = true>
  INLINE I codes(size_t quad, int v) const {
    const uint8_t* run = codes_ + quad / 8 * kRunBytes;
    const int line = (quad % 8 * 2 + v) * 64;
    if (Prefetches && line < kRunBytes) prefetch_weights<kBlockBytes>(run + line);
    return unpack_quad<kFormat.bits>(run, quad % 8, v);
  }

  INLINE Scale scale(int v) const {
    UNROLL for (int line = 0; line < kHeaderBytes; line += 128) {
      prefetch_weights<kBlockBytes>(header_ + line + 64 * v);
    }
    constexpr int16_t kBias = kFormat.has_mins ? 0 : 1 << (kFormat.field_bits - 1);
    const auto* halves = reinterpret_cast<const Half*>(header_);
    const uint8_t* fields = header_ + (1 + kFormat.has_mins) * sizeof(Half) * kPanel;
    Scale result;
    result.scale = load(halves, v);
    result.min_scale = kFormat.has_mins ? load(halves + kPanel, v) : F{};
    UNROLL for (int quad = 0; quad < kFields / 4; ++quad) {
      const auto four = (UnsignedPairs)unpack_quad<kFormat.field_bits, kFields>(fields, quad, v);
      result.pairs[2 * quad] = (I)((Pairs)(four & 0xff) - kBias);
      result.pairs[2 * quad + 1] = (I)((Pairs)(four >> 8) - kBias);
    }
    return result;
  }

  INLINE void next() { header_ = codes_ + kSteps * kStepBytes, codes_ = header_ + kHeaderBytes; }

 private:
  const uint8_t *header_, *codes_;
};

// Quantizes one super-block of inputs. A sub-block's dot product must fit 16 bits with any codes,
// so inputs that are nearly all large get fewer than 127 levels. That is rare in a real model.
template <SuperBlockFormat Format>
INLINE void quantize_super_block(const float* x, InputBlock<kSuperBlock>& out) {
  constexpr int kSub = Format.sub_block, kMiddle = 1 << (Format.bits - 1);
  I maxima{};  // compared as integers, so that a NaN is the largest
  float heaviest = 0;
  for (int first = 0; first < kSuperBlock; first += kSub) {
    F sizes{}, values{};
    UNROLL for (int i = 0; i < kSub; i += kLanes) {
      const F value = load(x + first + i);
      maxima = kMax(maxima, (I)abs(value)), sizes += abs(value), values += value;
    }
    // Times the middle code, this bounds the dot product.
    const float weight = sum_lanes(sizes) + (Format.has_mins ? std::abs(sum_lanes(values)) : 0);
    heaviest = std::max(heaviest, weight);
  }
  const float absmax = std::max(std::bit_cast<float>(reduce(maxima, kMax)), 1e-30f);
  constexpr float kLimit = INT16_MAX / kMiddle - kSub;  // this leaves room for rounding
  const float levels = std::floor(std::min(127.f, kLimit * (absmax / heaviest)));
  out.scale = absmax / levels;

  const F inverse = splat(levels / absmax);
  for (int step = 0; step < kSuperBlock / (2 * kSub); ++step, x += 2 * kSub) {
    int8_t* values = out.values + step * 2 * kSub;
    U totals[2] = {};  // of each sub-block, in the low 16 bits
    UNROLL for (int i = 0; i < 2 * kSub; i += kLanes) {
      const F shifted = fmadd(load(x + i), inverse, splat(kRounder));
      to_u8(values + i, (I)shifted);
      totals[i / kSub] += (U)shifted;
    }
    if constexpr (kSumsPerLane == 2) {
      using Eight = uint16_t __attribute__((vector_size(16)));
      const auto both = read<std::array<Eight, kSub / 8>>(values);
      UNROLL for (int i = 0; i < kSub / 16; ++i) {
        const Eight a = both[i], b = both[kSub / 16 + i];
        write(values + 32 * i, __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11));
        write(values + 32 * i + 16, __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15));
      }
    }
    const uint32_t factor = Format.has_mins ? 1 : -kMiddle;
    const int16_t a = factor * reduce(totals[0], kSum), b = factor * reduce(totals[1], kSum);
    if constexpr (Format.has_mins || kSumsPerLane == 2)
      out.sums[step] = uint16_t(a) | b << 16;
    else
      out.sums[2 * step] = a, out.sums[2 * step + 1] = b;
  }
}

template <SuperBlockFormat Format>
void quantize_row_super_blocks(const Matmul& matmul, int row) {
  const Matrix& m = *matmul.weight;
  const float* x = matmul.x + size_t(row) * m.inputs;
  row_scales<kSuperBlock>(matmul)[row] = 1;
  auto* out = first_block<kSuperBlock>(matmul, row);
  for (int k = -skipped_inputs(m); k < m.inputs; k += kSuperBlock, out += kTileRows) {
    const int first = std::max(0, -k), end = std::min(kSuperBlock, m.inputs - k);
    float padded[kSuperBlock];
    const bool whole = end - first == kSuperBlock;
    if (!whole) {
      std::fill_n(padded, kSuperBlock, 0.f);
      std::copy_n(x + (k + first), end - first, padded + first);
    }
    quantize_super_block<Format>(whole ? x + k : padded, *out);
    out->first_step = first / (2 * Format.sub_block);
    out->end_step = ceil_div(end, 2 * Format.sub_block);
  }
}

// Adds a super-block of one row to `sum`. `dot` is its dot product with sub-scale * code.
template <class Scale>
INLINE F add_block(F sum, I dot, const Scale& weights, const InputBlock<kSuperBlock>& x) {
  F scaled = to_float(dot) * weights.scale;
  if constexpr (constexpr int kSteps = Scale::kMinPairs; kSteps > 0) {
    I mins{};
    UNROLL for (int step = 0; step < kSteps; ++step) {
      mins = dot_pairs(mins, weights.pairs[kSteps + step], I{} + x.sums[step]);
    }
    scaled = fmadd(to_float(mins), weights.min_scale, scaled);
  }
  return fmadd(scaled, splat(x.scale), sum);
}

// The counterpart of quantized_tile in quantized_tile.h.
template <int Rows, SuperBlockFormat Format, class Panel>
INLINE void super_block_tile(Panel& panel, const InputBlock<kSuperBlock>* x, size_t stride,
                             int blocks, F (*__restrict sums)[2]) {
  constexpr int kStep = 2 * Format.sub_block, kQuads = Panel::kQuadsPerSum;
  const auto row = [&](int r) -> auto& { return x[r / kTileRows * stride + r % kTileRows]; };
  for (int block = 0; block < blocks; ++block, x += kTileRows, panel.next()) {
    const auto &left = panel.scale(0), &right = panel.scale(1);
    const auto weights = [&](int v) -> auto& { return v ? right : left; };
    I totals[Rows][2];
    clear<Rows>(totals);
    _Pragma("GCC unroll 1") for (size_t step = x->first_step; step < x->end_step; ++step) {
      UNROLL for (int part = 0; part < kSumsPerStep; ++part) {
        I dots[Rows][2];
        UNROLL for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] =
            I{} + (Format.has_mins ? 0 : row(r).sums[step * kSumsPerStep + part]);
        UNROLL for (int i = 0; i < kQuads; ++i) {
          const int quad = part * kQuads + i;
          const I codes[2] = {panel.codes(step * (kStep / 4) + quad, 0),
                              panel.codes(step * (kStep / 4) + quad, 1)};
          UNROLL for (int r = 0; r < Rows; ++r) {
            const auto inputs = quad_of(row(r).values + step * kStep, quad);
            UNROLL for (int v = 0; v < 2; ++v) dots[r][v] =
                dot_narrow(dots[r][v], codes[v], inputs);
          }
        }
        UNROLL for (int v = 0; v < 2; ++v) {
          const I sub_scales = sub_scales_of(weights(v).pairs[step], part);
          UNROLL for (int r = 0; r < Rows; ++r) totals[r][v] =
              add_scaled(totals[r][v], dots[r][v], sub_scales);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        sums[r][v] = add_block(sums[r][v], totals[r][v], weights(v), row(r));
      }
    }
  }
}

}  // namespace
}  // namespace shardline
