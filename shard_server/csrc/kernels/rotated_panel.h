// The format of `--quantize int4`, which weights/rotated.py explains. A row of weights
// and a row of activations have one float scale each, so a whole dot product is an exact integer.
#pragma once

#include "hadamard.h"
#include "quantize_inputs.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

constexpr int kRotation = 64, kSubBlock = 16;
// The inputs between two multiplications by sub-scales.
constexpr int kRotatedBlock = kSubBlock * kSumsPerLane;

// out = rotate(x * gain), padded to whole rotations. Gives the largest magnitude, or NaN.
INLINE float rotate_row(const float* x, const float* gain, int inputs, float* out) {
  I maxima{};  // compared as integers, so that a NaN is the largest
  for (int k = 0; k < inputs; k += kRotation) {
    F block[kRotation / kLanes];
    UNROLL for (int i = 0; i < kRotation; i += kLanes) {
      const int count = inputs - k - i;
      block[i / kLanes] =
          butterflies_within(load_n(x + k + i, count) * load_n(gain + k + i, count) * 0.125f);
    }
    UNROLL for (int gap = 1; gap < kRotation / kLanes; gap *= 2) {
      UNROLL for (int i = 0; i < kRotation / kLanes; ++i) {
        if (!(i & gap)) butterfly(block[i], block[i + gap]);
      }
    }
    UNROLL for (int i = 0; i < kRotation; i += kLanes) {
      store(out + k + i, block[i / kLanes]);
      maxima = kMax(maxima, (I)abs(block[i / kLanes]));
    }
  }
  return std::max(std::bit_cast<float>(reduce(maxima, kMax)), 1e-30f);
}

template <>
struct PackedPanel<Storage::rotated, kRotatedBlock> {
  using Sum = I;
  using Scale = I;
  static constexpr Codes kCodes = Codes::narrow;
  static constexpr int kQuadsPerSum = kRotatedBlock / 4, kHeaderBytes = kSumsPerLane * kPanel;
  static constexpr int kBlockBytes = kHeaderBytes + kRotatedBlock * kPanel / 2;

  static size_t bytes(const Matrix& m) { return size_t(m.depth / kRotatedBlock) * kBlockBytes; }

  PackedPanel(const Matrix& m, int panel) : block_(m.data + panel * bytes(m)) {}

  const uint8_t* position() const { return block_; }

  INLINE I codes(int quad, int v) const {
    const U both = read<U>(block_ + kHeaderBytes + (quad / 2 * 2 + v) * sizeof(I));
    return (I)((quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
  }
  INLINE I scale(int v) const { return load_sub_scales(block_ + v * kSumsPerLane * kLanes); }
  INLINE void next() {
    UNROLL for (int line = 0; line < kBlockBytes; line += 64) {
      prefetch_weights<kBlockBytes>(block_ + line);
    }
    block_ += kBlockBytes;
  }

 private:
  const uint8_t* block_;
};

// Rotates a row of x, and sets its scale. Gives the row, and the inverse of that scale.
INLINE std::pair<const float*, F> rotated_inputs(const Matmul& matmul, int row) {
  const Matrix& m = *matmul.weight;
  float* x = static_cast<float*>(scratch(Scratch::task, m.depth * sizeof(float)));
  const float largest = rotate_row(matmul.x + size_t(row) * m.inputs, m.gain, m.inputs, x);
  row_scales<kRotatedBlock>(matmul)[row] = largest / 127;
  return {x, splat(127 / largest)};
}

// The codes are unsigned, so each dot product starts from minus the middle code times its inputs.
void quantize_row_rotated(const Matmul& matmul, int row) {
  const auto [x, inverse] = rotated_inputs(matmul, row);
  const int depth = matmul.weight->depth;
  auto* out = first_block<kRotatedBlock>(matmul, row);
  for (int k = 0; k < depth; k += kRotatedBlock, out += kTileRows) {
    U sums[2] = {};  // of each sub-block, in the low 16 bits
    UNROLL for (int i = 0; i < kRotatedBlock; i += kLanes) {
      const F shifted = fmadd(load(x + k + i), inverse, splat(kRounder));
      to_u8(out->values + i, (I)shifted);
      sums[i / kSubBlock] += (U)shifted;
    }
    if constexpr (kSumsPerLane == 2) {
      // The two sub-blocks take turns, two inputs at a time, in the order of their packed codes.
      using Eight = uint16_t __attribute__((vector_size(16)));
      const Eight a = read<Eight>(out->values), b = read<Eight>(out->values + kSubBlock);
      write(out->values, __builtin_shufflevector(a, b, 0, 8, 2, 10, 1, 9, 3, 11));
      write(out->values + kSubBlock, __builtin_shufflevector(a, b, 4, 12, 6, 14, 5, 13, 7, 15));
      out->start = uint16_t(-8 * reduce(sums[0], kSum)) | (-8 * reduce(sums[1], kSum)) << 16;
    } else {
      out->start = -8 * int16_t(reduce(sums[0], kSum));
    }
  }
}

}  // namespace
}  // namespace shardline
