// bfloat16 weights and float activations as 16-bit integers, whose dot product does twice the work
// of a float multiply. A block's step follows from its length (the 2-norm), not its peak: by
// Cauchy-Schwarz no sum can then overflow, and rounding costs a twentieth of bfloat16's own.
#pragma once

#include "activations.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

constexpr int kShortInputs = 64, kShortBytes = 2 * kShortInputs;  // of a row's block
constexpr float kInputLength = 32760;  // times the weights' in ops/cpu/packing.py, under 2^31

inline void shorten_row(const Product& p, int row) {
  const Matrix& m = *p.weight;
  const int blocks = m.depth / kShortInputs;
  const float* x = p.x + size_t(row) * m.inputs;
  auto* out = static_cast<InputBlock<kShortBytes>*>(p.inputs) +
              size_t(row / kTileRows * kTileRows) * blocks + row % kTileRows;
  row_units<kShortBytes>(p)[row] = 1;
  for (int k = 0; k < m.depth; k += kShortInputs, out += kTileRows) {
    F values[kShortInputs / kLanes], squares{};
    I peaks{};  // compared as integers, a NaN is the largest of all
    UNROLL for (int i = 0; i < kShortInputs; i += kLanes) {
      values[i / kLanes] = load_some(x + k + i, m.inputs - k - i);
      peaks = kMax(peaks, (I)abs(values[i / kLanes]));
    }
    const float peak = std::max(std::bit_cast<float>(reduce(peaks, kMax)), 1e-30f);
    UNROLL for (F& value : values) value *= 1 / peak, squares = fmadd(value, value, squares);
    // A whole number, so that the peak, often an outlier, is not rounded at all.
    const float steps = std::floor(kInputLength / std::sqrt(std::max(1.f, sum_lanes(squares))));
    UNROLL for (int i = 0; i < kShortInputs; i += kLanes) {
      const U shifted = (U)fmadd(values[i / kLanes], splat(steps), splat(kRounder));
      write(out->values + 2 * i, __builtin_convertvector(shifted, Shorts));
    }
    out->scale.value = peak / steps;
  }
}

// The weights stay as the checkpoint has them, and become integers as they are read. Here a quad
// is two consecutive inputs.
template <>
class PackedPanel<Storage::bf16_blocks, kShortBytes> {
 public:
  static constexpr Codes kCodes = Codes::shorts;
  static constexpr int kRun = kShortBytes / 4, kBlockBytes = kShortBytes * kPanel;

  static size_t header_bytes(const Matrix& m) { return round_up(m.depth / m.block * kPanel, 64); }
  static size_t bytes(const Matrix& m) { return header_bytes(m) + size_t{2} * m.depth * kPanel; }

  PackedPanel(const Matrix& m, int panel)
      : exponents_(m.data + panel * bytes(m)), codes_(exponents_ + header_bytes(m)) {
    read_steps();
  }

  const uint8_t* place() const { return codes_; }

  INLINE I codes(int quad, int v) const {
    const uint8_t* at = codes_ + (quad * 2 + v) * sizeof(I);
    if (v * sizeof(I) % 64 == 0) __builtin_prefetch(at + kPrefetchDistance);
    const U both = read<U>(at);
    return low_halves((I)((F)(both << 16) + rounders_[v]),
                      (I)((F)(both & 0xffff0000u) + rounders_[v]));
  }
  INLINE Affine affine(int v) const {
    return {(F)((U)from_bytes(exponents_ + v * kLanes) << 23), F{}};
  }
  INLINE void next() { exponents_ += kPanel, codes_ += kBlockBytes, read_steps(); }

 private:
  INLINE void read_steps() {
    UNROLL for (int v = 0; v < 2; ++v) rounders_[v] = affine(v).scale * kRounder;
  }

  const uint8_t *exponents_, *codes_;
  F rounders_[2];
};

}  // namespace
}  // namespace shardline
