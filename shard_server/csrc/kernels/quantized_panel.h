// Readers that walk one panel of quantized weights, a block of inputs at a time. ops/cpu/packing.py
// describes the bytes. All readers have the same methods:
//   codes(quad, v)  for each output of vector v, the codes of four consecutive inputs, a byte each
//   scale(v)        the Scale of those outputs in the current block
//   next()          moves on to the next block
// Blocks are added up in the type Sum.
#pragma once

#include "bit_planes.h"
#include "matmul_common.h"

namespace shardline {
namespace {

// The bytes before each group's codes. Each output has a float16 scale, and either an 8-bit zero
// point or a float16 offset.
constexpr int header_bytes(const Matrix& m) { return (m.zero_step ? 3 : 4) * kPanel; }

// Selects the dot product of isa.h.
enum class Codes { narrow, wide, int16 };

template <Codes Kind>
INLINE I dot(I sum, I codes, auto x) {
  if constexpr (Kind == Codes::narrow) return dot_narrow(sum, codes, x);
  if constexpr (Kind == Codes::wide) return dot_wide(sum, codes, x);
  if constexpr (Kind == Codes::int16) return dot_int16(sum, codes, x);
}

// weight = scale * code + offset
struct Affine {
  F scale, offset;
};

// Reads the packed weights.
template <Storage Kind, int Block>
struct PackedPanel {
  using Sum = F;
  using Scale = Affine;
  static constexpr int kBits = Kind == Storage::u8 ? 8 : Kind == Storage::u5 ? 5 : 4;
  static constexpr bool kNarrow = kBits < 8;
  static constexpr Codes kCodes = kNarrow ? Codes::narrow : Codes::wide;
  // How many quads dot_narrow can add up before a 16-bit sum could overflow.
  static constexpr int kQuadsPerSum = Kind == Storage::u5 ? 4 : 8;
  static constexpr int kBias = kNarrow ? 0 : kWideBias;
  static constexpr int kBlockBytes = plane_bytes(Block, kBits);

  static size_t bytes(const Matrix& m) {
    return size_t(m.depth / m.group_size) * (header_bytes(m) + m.group_size / Block * kBlockBytes);
  }

  PackedPanel(const Matrix& m, int panel)
      : header_(m.data + panel * bytes(m)),
        codes_(header_ + header_bytes(m)),
        group_blocks_(m.group_size / Block),
        blocks_left_(group_blocks_),
        zero_step_(m.zero_step) {}

  const uint8_t* position() const { return codes_; }

  INLINE I codes(size_t quad, int v) const {
    const uint8_t* run = codes_ + quad / 8 * plane_bytes(32, kBits);
    const int line = (quad % 8 * 2 + v) * 64;
    if (line < plane_bytes(std::min(32, Block), kBits)) prefetch_weights<kBlockBytes>(run + line);
    return unpack_quad<kBits>(run, quad % 8, v);
  }

  INLINE Affine scale(int v) const {
    const F scale = from_half(header_ + v * 2 * kLanes);
    if (!zero_step_)
      return {scale, fmadd(scale, splat(kBias), from_half(header_ + 2 * kPanel + v * 2 * kLanes))};
    const F zero = to_float(from_u8(header_ + 2 * kPanel + v * kLanes));
    return {scale, scale * fmadd(zero, splat(-zero_step_), splat(kBias))};
  }

  INLINE void next() {
    codes_ += kBlockBytes;
    if (--blocks_left_) return;
    UNROLL for (int line = 0; line < 4 * kPanel; line += 64) {
      prefetch_weights<kBlockBytes>(codes_ + line);
    }
    blocks_left_ = group_blocks_;
    header_ = codes_;
    codes_ += (zero_step_ ? 3 : 4) * kPanel;
  }

 private:
  const uint8_t *header_, *codes_;
  int group_blocks_, blocks_left_;
  float zero_step_;
};

// One block of a panel, unpacked.
template <class Packed, int Block>
struct Decoded {
  I codes[Block / 4][2];
  typename Packed::Scale scale[2];
};

// Reads the packed weights, and saves them decoded for the tiles that follow. A tile is bound by
// its multiplies, so the stores are free.
template <class Packed, int Block>
struct DecodingPanel : Packed {
  Decoded<Packed, Block>* at;

  INLINE I codes(size_t quad, int v) const { return at->codes[quad][v] = Packed::codes(quad, v); }
  INLINE const auto& scale(int v) const { return at->scale[v] = Packed::scale(v); }
  INLINE void next() { ++at, Packed::next(); }
};

// Reads what a DecodingPanel saved, and prefetches the packed weights that come next.
template <class Packed, int Block>
struct DecodedPanel {
  using Sum = typename Packed::Sum;
  using Scale = typename Packed::Scale;
  static constexpr Codes kCodes = Packed::kCodes;
  static constexpr int kQuadsPerSum = Packed::kQuadsPerSum;
  // Prefetches are spread over the multiplies, at a rate at which three tiles cover the next chunk
  // even with the widest codes.
  static constexpr int kPrefetchesPerFourQuads =
      ceil_div(Packed::kBlockBytes * 16 / Block, Packed::kCodes == Codes::narrow ? 256 : 192);
  static constexpr int kPrefetchesPerBlock = kPrefetchesPerFourQuads * Block / 16;
  const Decoded<Packed, Block>* at;
  const uint8_t* upcoming;  // the next packed weights to prefetch
  size_t prefetch_stride;

  INLINE I codes(size_t quad, int v) {
    if (!v && (quad & 3) < kPrefetchesPerFourQuads)
      __builtin_prefetch(upcoming, 0, 2), upcoming += prefetch_stride;
    return at->codes[quad][v];
  }
  INLINE const auto& scale(int v) const { return at->scale[v]; }
  INLINE void next() { ++at; }
};

}  // namespace
}  // namespace shardline
