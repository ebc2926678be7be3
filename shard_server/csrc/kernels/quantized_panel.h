// Readers of one panel of quantized weights, a block of inputs at a time.
#pragma once

#include "panels.h"

namespace shardline {
namespace {

// For each output: a half-precision scale, then a zero point or a half-precision offset.
constexpr int header_bytes(const Matrix& m) { return (m.zero_step ? 3 : 4) * kPanel; }

enum class Codes { narrow, wide, shorts };

template <Codes Kind>
INLINE I dot(I sum, I codes, auto x) {
  if constexpr (Kind == Codes::narrow) return dot_narrow(sum, codes, x);
  if constexpr (Kind == Codes::wide) return dot_wide(sum, codes, x);
  if constexpr (Kind == Codes::shorts) return dot_shorts(sum, codes, x);
}

// Twice each FP4 value, plus 12.
INLINE I e2m1_table() {
  constexpr uint8_t kValues[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  I table;
  UNROLL for (int i = 0; i < kLanes; ++i) table[i] = read<int32_t>(kValues + i % 4 * 4);
  return table;
}

// weight = scale * code + offset
struct Affine {
  F scale, offset;
};

// Reads the stored form. A quad is four consecutive inputs, one byte each, in every lane.
template <Storage Kind, int Block>
class PackedPanel {
 public:
  static constexpr bool kNarrow = Kind != Storage::u8;
  static constexpr Codes kCodes = kNarrow ? Codes::narrow : Codes::wide;
  static constexpr int kRun = Kind == Storage::e2m1 ? 4 : 8;  // quads that a narrow sum holds
  static constexpr int kBias = kNarrow ? 0 : kWideBias;
  static constexpr int kBlockBytes = Block * kPanel / (kNarrow ? 2 : 1);

  static size_t bytes(const Matrix& m) {
    return size_t(m.depth / m.group) * (header_bytes(m) + m.group / Block * kBlockBytes);
  }

  PackedPanel(const Matrix& m, int panel)
      : header_(m.data + panel * bytes(m)),
        codes_(header_ + header_bytes(m)),
        group_blocks_(m.group / Block),
        left_(group_blocks_),
        zero_step_(m.zero_step) {}

  const uint8_t* place() const { return codes_; }

  INLINE I codes(int quad, int v) const {
    if constexpr (!kNarrow) return read<I>(codes_ + (quad * 2 + v) * sizeof(I));
    const U both = read<U>(codes_ + (quad / 2 * 2 + v) * sizeof(I));
    const I codes = (I)((quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
    return Kind == Storage::e2m1 ? look_up(e2m1_table(), codes) : codes;
  }

  INLINE Affine affine(int v) const {
    const F scale = from_half(header_ + v * 2 * kLanes);
    if (!zero_step_)
      return {scale, fmadd(scale, splat(kBias), from_half(header_ + 2 * kPanel + v * 2 * kLanes))};
    const F zero = to_float(from_bytes(header_ + 2 * kPanel + v * kLanes));
    return {scale, scale * fmadd(zero, splat(-zero_step_), splat(kBias))};
  }

  INLINE void next() {
    UNROLL for (int line = 0; line < kBlockBytes + 4 * kPanel; line += 64) {
      __builtin_prefetch(codes_ + kPrefetchDistance + line);
    }
    codes_ += kBlockBytes;
    if (--left_) return;
    left_ = group_blocks_;
    header_ = codes_;
    codes_ += (zero_step_ ? 3 : 4) * kPanel;
  }

 private:
  const uint8_t *header_, *codes_;
  int group_blocks_, left_;
  float zero_step_;
};

template <int Block>
struct Decoded {
  I codes[Block / 4][2];
  Affine affine[2];
};

// Reads the stored form, and leaves it decoded for the tiles that follow. A tile is bound by its
// multiplies, so the stores cost it nothing.
template <class Packed, int Block>
struct DecodingPanel : Packed {
  Decoded<Block>* at;

  INLINE I codes(int quad, int v) const { return at->codes[quad][v] = Packed::codes(quad, v); }
  INLINE Affine affine(int v) const { return at->affine[v] = Packed::affine(v); }
  INLINE void next() { ++at, Packed::next(); }
};

template <class Packed, int Block>
struct DecodedPanel {
  static constexpr Codes kCodes = Packed::kCodes;
  static constexpr int kRun = Packed::kRun;
  // Lines for four quads, and for a block. Three tiles then fetch all of the widest codes.
  static constexpr int kEach =
      ceil_div(Packed::kBlockBytes * 16 / Block, Packed::kCodes == Codes::narrow ? 256 : 192);
  static constexpr int kFetches = kEach * Block / 16;
  const Decoded<Block>* at;
  const uint8_t* upcoming;  // stored weights to fetch meanwhile
  size_t gap;

  INLINE I codes(int quad, int v) {
    if (!v && (quad & 3) < kEach) __builtin_prefetch(upcoming, 0, 2), upcoming += gap;
    return at->codes[quad][v];
  }
  INLINE Affine affine(int v) const { return at->affine[v]; }
  INLINE void next() { ++at; }
};

}  // namespace
}  // namespace shardline
