// Multiplies bfloat16 weights and float activations as 16-bit integers, because x86's int16 dot
// product does twice the work of a float FMA.
//
// Both sides are quantized in blocks of 64 inputs. A block's scale comes from its 2-norm, not its
// largest value, so by Cauchy-Schwarz no dot product can overflow int32. The rounding error is
// about a twentieth of bfloat16's.
#pragma once

#include <utility>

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
  const float* x = matmul.x + size_t(row) * m.inputs;
  auto* out = first_block<kInt16BlockBytes>(matmul, row);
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

// A weight's integer has at most bfloat16's 8 significant bits, so it is stored in 12 bits without
// loss: a byte, and a nibble that selects its factor, which is a sign times 2^0 to 2^7. This gives
// the low or the high byte of every factor, as a table for look_up.
INLINE I factor_bytes(bool high) {
  constexpr uint8_t kBytes[2][16] = {
      {1, 2, 4, 8, 16, 32, 64, 128, 255, 254, 252, 248, 240, 224, 192, 128},
      {0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255, 255, 255, 255, 255}};
  I table;
  UNROLL for (int i = 0; i < kLanes; ++i) table[i] = read<int32_t>(kBytes[high] + i % 4 * 4);
  return table;
}

// Each block's scale is a power of two. A quad is two inputs here, and two quads take three
// vectors: the nibbles of both, then the bytes of each.
template <>
struct PackedPanel<Storage::bf16_blocks, kInt16BlockBytes> {
  using Sum = F;
  using Scale = Affine;
  static constexpr Codes kCodes = Codes::int16;
  static constexpr int kQuadsPerSum = kInt16BlockBytes / 4,
                       kBlockBytes = kInt16BlockSize * kPanel * 3 / 2;

  static size_t header_bytes(int depth) { return round_up(depth / kInt16BlockSize * kPanel, 64); }
  static size_t bytes(int depth) {
    return header_bytes(depth) + size_t(depth / kInt16BlockSize) * kBlockBytes;
  }
  static size_t bytes(const Matrix& m) { return bytes(m.depth); }

  PackedPanel(const uint8_t* data, int depth, int panel)
      : exponents_(data + panel * bytes(depth)), codes_(exponents_ + header_bytes(depth)) {}
  PackedPanel(const Matrix& m, int panel) : PackedPanel(m.data, m.depth, panel) {}

  const uint8_t* position() const { return codes_; }

  INLINE I codes(int quad, int v) const {
    const uint8_t* at = codes_ + quad / 2 * 3 * sizeof(I);
    const int line = (quad % 2 * 2 + v) * 64;
    if (line < 3 * int(sizeof(I))) prefetch_weights<kBlockBytes>(at + line);
    const U nibbles = read<U>(at);
    const I index = (I)((quad % 2 ? nibbles >> 4 : nibbles) & 0x0f0f0f0f);
    const I factors =
        join_bytes(look_up(factor_bytes(false), index), look_up(factor_bytes(true), index), v);
    const UnsignedPairs both = read<UnsignedPairs>(at + (1 + quad % 2) * sizeof(I));
    return (I)((v ? both >> 8 : both & 0xff) * (UnsignedPairs)factors);
  }
  INLINE Affine scale(int v) const { return {(F)((U)from_u8(exponents_ + v * kLanes) << 23), F{}}; }
  INLINE void next() { exponents_ += kPanel, codes_ += kBlockBytes; }

 private:
  const uint8_t *exponents_, *codes_;
};

using Int16Panel = PackedPanel<Storage::bf16_blocks, kInt16BlockBytes>;

// Rounds a vector of bfloat16 pairs to multiples of `scale`, and gives their bytes and nibbles.
INLINE std::pair<UnsignedPairs, I> split_integers(U weights, F scale) {
  // Adding this to a weight leaves weight / scale, rounded, in the low bits of the sum.
  const F rounder = scale * kRounder;
  const U low = (U)((F)(weights << 16) + rounder), high = (U)((F)(weights & 0xffff0000u) + rounder);
  const Pairs integers = (Pairs)((low & 0xffff) | high << 16);
  UnsignedPairs size = (UnsignedPairs)(integers < 0 ? -integers : integers) & 0x7fff;
  Pairs nibbles = (integers < 0) & 8;
  UNROLL for (int shift = 0; shift < 7; ++shift) {
    nibbles -= size > 255;
    size = size > 255 ? size >> 1 : size;
  }
  return {size, (I)nibbles};
}

void pack_int16(ThreadPool& pool, const PackInt16& op, int panels) {
  pool.run(panels, [&](int index) {
    Int16Panel panel(op.panels, op.depth, index);
    const uint16_t* from = op.weights + size_t(index) * op.depth * kPanel;
    for (int k = 0; k < op.depth; k += kInt16BlockSize, panel.next()) {
      uint8_t* to = op.panels + (panel.position() - op.panels);
      for (int pair = 0; pair < kInt16BlockSize / 4; ++pair, to += 3 * sizeof(I)) {
        I nibbles{};
        for (int quad = 0; quad < 2; ++quad, from += 2 * kPanel) {
          const auto a = split_integers(read<U>(from), panel.scale(0).scale),
                     b = split_integers(read<U>(from + kPanel), panel.scale(1).scale);
          write(to + (1 + quad) * sizeof(I), a.first | b.first << 8);
          nibbles |= narrow_to_bytes(a.second, b.second) << 4 * quad;
        }
        write(to, nibbles);
      }
    }
  });
}

}  // namespace
}  // namespace shardline
