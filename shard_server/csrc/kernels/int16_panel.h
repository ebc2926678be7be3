// Multiplies bfloat16 weights and float activations as 16-bit integers, because x86's int16 dot
// product does twice the work of a float FMA.
//
// Both sides are quantized in blocks of 64 inputs. A block's scale comes from its 2-norm, not its
// largest value, so by Cauchy-Schwarz no dot product can overflow int32. The rounding error is
// about a twentieth of bfloat16's.
#pragma once

#include "quantize_inputs.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

constexpr int kInt16BlockSize = 64, kInt16BlockBytes = 2 * kInt16BlockSize;
// The 2-norm of a quantized block of activations. Times _WEIGHT_NORM in ops/cpu/packing.py, it is
// under 2^31.
constexpr float kInputNorm = 32760;

inline void quantize_row_int16(const Matmul& matmul, int row) {
  const Matrix& m = *matmul.weight;
  const int blocks = m.depth / kInt16BlockSize;
  const float* x = matmul.x + size_t(row) * m.inputs;
  auto* out = static_cast<InputBlock<kInt16BlockBytes>*>(matmul.prepared) +
              size_t(row / kTileRows * kTileRows) * blocks + row % kTileRows;
  row_scales<kInt16BlockBytes>(matmul)[row] = 1;
  for (int k = 0; k < m.depth; k += kInt16BlockSize, out += kTileRows) {
    F values[kInt16BlockSize / kLanes], squares{};
    I maxima{};  // compared as integers, so that a NaN is the largest
    UNROLL for (int i = 0; i < kInt16BlockSize; i += kLanes) {
      values[i / kLanes] = load_n(x + k + i, m.inputs - k - i);
      maxima = kMax(maxima, (I)abs(values[i / kLanes]));
    }
    const float absmax = std::max(std::bit_cast<float>(reduce(maxima, kMax)), 1e-30f);
    UNROLL for (F& value : values) value *= 1 / absmax, squares = fmadd(value, value, squares);
    // The largest value, often an outlier, maps to an integer, so it has no rounding error.
    const float steps = std::floor(kInputNorm / std::sqrt(std::max(1.f, sum_lanes(squares))));
    UNROLL for (int i = 0; i < kInt16BlockSize; i += kLanes) {
      const U shifted = (U)fmadd(values[i / kLanes], splat(steps), splat(kRounder));
      write(out->values + 2 * i, __builtin_convertvector(shifted, U16));
    }
    out->scale.value = absmax / steps;
  }
}

// The weights stay bfloat16 in memory, and are rounded to integers as they are read. Each block's
// scale is a power of two. The four bytes of a quad are two inputs here.
template <>
class PackedPanel<Storage::bf16_blocks, kInt16BlockBytes> {
 public:
  static constexpr Codes kCodes = Codes::int16;
  static constexpr int kQuadsPerSum = kInt16BlockBytes / 4, kBlockBytes = kInt16BlockBytes * kPanel;

  static size_t header_bytes(const Matrix& m) {
    return round_up(m.depth / m.activation_block * kPanel, 64);
  }
  static size_t bytes(const Matrix& m) { return header_bytes(m) + size_t{2} * m.depth * kPanel; }

  PackedPanel(const Matrix& m, int panel)
      : exponents_(m.data + panel * bytes(m)), codes_(exponents_ + header_bytes(m)) {
    read_steps();
  }

  const uint8_t* position() const { return codes_; }

  INLINE I codes(int quad, int v) const {
    const uint8_t* at = codes_ + (quad * 2 + v) * sizeof(I);
    if (v * sizeof(I) % 64 == 0) __builtin_prefetch(at + kPrefetchDistance);
    const U both = read<U>(at);
    return low_halves((I)((F)(both << 16) + rounders_[v]),
                      (I)((F)(both & 0xffff0000u) + rounders_[v]));
  }
  INLINE Affine affine(int v) const {
    return {(F)((U)from_u8(exponents_ + v * kLanes) << 23), F{}};
  }
  INLINE void next() { exponents_ += kPanel, codes_ += kBlockBytes, read_steps(); }

 private:
  INLINE void read_steps() {
    UNROLL for (int v = 0; v < 2; ++v) rounders_[v] = affine(v).scale * kRounder;
  }

  const uint8_t *exponents_, *codes_;
  // Adding one of these to a weight leaves weight / scale, rounded, in the low bits of the sum.
  F rounders_[2];
};

}  // namespace
}  // namespace shardline
