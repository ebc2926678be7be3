// Readers of one panel of quantized weights, a block of inputs at a time.
#pragma once

#include "panels.h"

namespace shardline {
namespace {

constexpr int kHeaderBytes = 3 * kPanel;  // a half-precision scale and a zero point per output

constexpr size_t quantized_panel_bytes(const Matrix& m, int bits) {
  return size_t(m.depth / m.group) * (kHeaderBytes + m.group * kPanel * bits / 8);
}

// weight = scale * code + offset
struct Affine {
  F scale, offset;
};

// Reads the stored form. A quad is four consecutive inputs, one byte each, in every lane.
template <int Bits, int Block>
class PackedPanel {
 public:
  static constexpr bool kNarrow = Bits == 4;
  static constexpr int kBias = kNarrow ? 0 : kWideBias;
  static constexpr int kBlockBytes = Block * kPanel * Bits / 8;

  PackedPanel(const Matrix& m, int panel)
      : header_(m.data + panel * quantized_panel_bytes(m, Bits)),
        codes_(header_ + kHeaderBytes),
        group_blocks_(m.group / Block),
        left_(group_blocks_),
        zero_step_(m.zero_step) {}

  INLINE I codes(int quad, int v) const {
    if constexpr (Bits == 8) return read<I>(codes_ + (quad * 2 + v) * sizeof(I));
    const U both = read<U>(codes_ + (quad / 2 * 2 + v) * sizeof(I));
    return (I)((quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
  }

  INLINE Affine affine(int v) const {
    const F scale = from_half(header_ + v * 2 * kLanes);
    const F zero = to_float(from_bytes(header_ + 2 * kPanel + v * kLanes));
    return {scale, scale * fmadd(zero, splat(-zero_step_), splat(kBias))};
  }

  INLINE void next() {
    UNROLL for (int line = 0; line < kBlockBytes + kHeaderBytes; line += 64) {
      __builtin_prefetch(codes_ + kPrefetchDistance + line);
    }
    codes_ += kBlockBytes;
    if (--left_) return;
    left_ = group_blocks_;
    header_ = codes_;
    codes_ += kHeaderBytes;
  }

 private:
  const uint8_t *header_, *codes_;
  int group_blocks_, left_;
  float zero_step_;
};

// Reads blocks that were decoded once for many rows.
template <bool Narrow, int Block>
struct DecodedPanel {
  static constexpr bool kNarrow = Narrow;
  struct Decoded {
    I codes[Block / 4][2];
    Affine affine[2];
  };
  const Decoded* at;
  const uint8_t* upcoming;  // stored weights to fetch meanwhile
  int upcoming_step;

  INLINE I codes(int quad, int v) const { return at->codes[quad][v]; }
  INLINE Affine affine(int v) const { return at->affine[v]; }
  INLINE void next() {
    ++at;
    __builtin_prefetch(upcoming, 0, 2);
    __builtin_prefetch(upcoming + upcoming_step / 2, 0, 2);
    upcoming += upcoming_step;
  }
};

}  // namespace
}  // namespace shardline
