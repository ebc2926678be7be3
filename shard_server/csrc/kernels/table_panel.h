// 4-bit codes that stand for the entries of a table: NVFP4, MXFP4 and GGUF's IQ4. A weight is
// scale * entry, and a block of inputs has one scale. ops/cpu/tables.py describes the bytes.
//
// The dot products take unsigned bytes, so the entries are stored with a bias. Each dot product
// starts from minus the bias times its inputs, which cancels that at no cost.
#pragma once

#include "fp8.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

// FP4's values are doubled, which makes them integers.
constexpr int8_t kFp4Entries[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr int8_t kIq4Entries[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};

// The table for look_up.
INLINE I biased_table(const int8_t (&entries)[16], int bias) {
  U table{};
  UNROLL for (int i = 0; i < kLanes; ++i) {
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      table[i] |= uint32_t(entries[i % 4 * 4 + byte] + bias) << 8 * byte;
    }
  }
  return (I)table;
}

template <Storage Kind, int Block>
  requires(has_table(Kind))
struct PackedPanel<Kind, Block> {
  using Sum = F;
  using Scale = F;
  static constexpr bool kNarrow = Kind != Storage::iq4;
  static constexpr Codes kCodes = kNarrow ? Codes::narrow : Codes::wide;
  static constexpr int kBias = kNarrow ? 12 : 128;
  // The part of the bias that the dot product does not subtract by itself.
  static constexpr int kExcess = kNarrow ? kBias : kBias - kWideBias;
  // With its start, a 16-bit sum of FP4 stays within 16 * 12 * 127.
  static constexpr int kQuadsPerSum = 8;
  static constexpr int kHeaderBytes = table_scale_bytes(Kind) * kPanel,
                       kBlockBytes = kHeaderBytes + plane_bytes(Block, 4);

  static size_t bytes(const Matrix& m) { return size_t(m.depth / Block) * kBlockBytes; }

  PackedPanel(const Matrix& m, int panel) : block_(m.data + panel * bytes(m)) {}

  const uint8_t* position() const { return block_; }

  INLINE I codes(size_t quad, int v) const {
    const int line = (quad * 2 + v) * 64;
    if (line < kBlockBytes) prefetch_weights<kBlockBytes>(block_ + line);
    return look_up(biased_table(kNarrow ? kFp4Entries : kIq4Entries, kBias),
                   unpack_quad<4>(block_ + kHeaderBytes, quad, v));
  }

  INLINE F scale(int v) const {
    if constexpr (Kind == Storage::nvfp4)
      return load(reinterpret_cast<const E4m3*>(block_) + v * kLanes);
    if constexpr (Kind == Storage::mxfp4) return (F)(from_u8(block_ + v * kLanes) << 23);
    if constexpr (Kind == Storage::iq4) return from_half(block_ + v * 2 * kLanes);
  }

  INLINE void next() { block_ += kBlockBytes; }

 private:
  const uint8_t* block_;
};

}  // namespace
}  // namespace shardline
