// Readers that decode a panel into AMX's tiles, 64 inputs at a time. All have the same members:
//   kChunk           the inputs that are summed as integers
//   kPlanes          the bytes of a decoded weight
//   begin(scales)    starts a chunk, and saves its scales
//   decode(i, x, to) decodes the next 64 inputs, which are number i of the chunk
//   add(...)         adds one row's integer dot products with a chunk to its sums
#pragma once

#include "amx.h"
#include "quantized_tile.h"
#include "rotated_panel.h"
#include "super_block_panel.h"

namespace shardline {
namespace {

// 64 inputs of a panel: for each vector of outputs, the weights' low bytes and any high bytes.
template <int Planes>
struct WeightTiles {
  Tile tiles[Planes][2];
};

// A code times its sub-scale does not fit a byte. So the product is split into two bytes, which are
// multiplied separately.
class ProductSplitter {
 public:
  // The sub-scales are byte number `byte` of each lane.
  INLINE ProductSplitter(I sub_scales, int byte, int middle_code)
      : even_(look_up(sub_scales, (I)((U)(lane_index() % 4 * 4 + byte) * 0x10001 | 0x80008000u))),
        odd_(even_ << 8),
        middle_(middle_code ? products(I{} + middle_code * 0x01010101, even_) : Pairs{}) {}

  INLINE void write(I codes, WeightTiles<2>& to, int v, int quad) const {
    const Pairs even = products(codes, even_) - middle_, odd = products(codes, odd_) - middle_;
    to.tiles[0][v].rows[quad] = with_swapped(even, 0xaaaaaaaaaaaaaaaa, odd);
    to.tiles[1][v].rows[quad] = with_swapped(odd, 0x5555555555555555, even);
  }

 private:
  static INLINE Pairs products(I codes, I factors) {
    return (Pairs)_mm512_maddubs_epi16((__m512i)codes, (__m512i)factors);
  }
  // Gives a, with each byte that `mask` selects replaced by the other byte of that pair in b.
  static INLINE I with_swapped(Pairs a, uint64_t mask, Pairs b) {
    const I swap = lane_index() % 4 * 0x04040404 + 0x02030001;
    return (I)_mm512_mask_shuffle_epi8((__m512i)a, mask, (__m512i)b, (__m512i)swap);
  }

  const I even_, odd_;
  const Pairs middle_;
};

// For 4-bit codes in groups.
template <Storage Kind, int Block>
struct AmxPanel : PackedPanel<Kind, Block> {
  using PackedPanel<Kind, Block>::PackedPanel;
  static constexpr int kChunk = Block, kPlanes = 1;

  INLINE void begin(Affine* scales) { scales[0] = this->scale(0), scales[1] = this->scale(1); }
  INLINE void decode(size_t index, const InputBlock<Block>&, WeightTiles<1>& to) {
    UNROLL for (int quad = 0; quad < kAmxRows; ++quad) {
      UNROLL for (int v = 0; v < 2; ++v) to.tiles[0][v].rows[quad] =
          this->codes(index * kAmxRows + quad, v);
    }
    if (index == kChunk / kAmxDepth - 1) this->next();
  }
  static INLINE F add(F sum, I dot, const Affine& scale, const InputBlock<Block>& x) {
    return add_block(sum, to_float(dot) * x.scale.value, scale, x);
  }
};

template <>
struct AmxPanel<Storage::rotated, kRotatedBlock> : PackedPanel<Storage::rotated, kRotatedBlock> {
  using PackedPanel::PackedPanel;
  static constexpr int kChunk = 256, kPlanes = 2;  // its tiles stay in the L1 cache

  INLINE void begin(I*) {}
  INLINE void decode(size_t, const auto&, WeightTiles<2>& to) {
    UNROLL for (int first = 0; first < kAmxRows; first += 4, next()) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const ProductSplitter splitter(from_u8(position() + v * kLanes), 0, 8);
        UNROLL for (int quad = 0; quad < 4; ++quad)
            splitter.write(codes(quad, v), to, v, first + quad);
      }
    }
  }
  static INLINE I add(I sum, I dot, I, const auto&) { return sum + dot; }
};

template <Storage Kind>
struct AmxPanel<Kind, kSuperBlock> : PackedPanel<Kind, kSuperBlock> {
  using Packed = PackedPanel<Kind, kSuperBlock>;
  using Packed::Packed;
  using Scale = typename Packed::Scale;
  static constexpr int kChunk = kSuperBlock, kPlanes = 2;

  INLINE void begin(Scale* scales) {
    scales[0] = this->scale(0), scales[1] = this->scale(1), scales_ = scales;
  }
  // Where a shard has no weights its inputs are zero, so the tiles may hold anything there.
  INLINE void decode(size_t index, const InputBlock<kSuperBlock>& x, WeightTiles<2>& to) {
    constexpr int kQuads = Packed::kFormat.sub_block / 4;
    UNROLL for (int first = 0; first < kAmxRows; first += kQuads) {
      const size_t step = index * (kAmxDepth / Packed::kStep) + first / (2 * kQuads);
      if (step < x.first_step || step >= x.end_step) continue;
      UNROLL for (int v = 0; v < 2; ++v) {
        const ProductSplitter splitter(scales_[v].pairs[step], first / kQuads % 2 * 2,
                                       Packed::kMiddle);
        UNROLL for (int quad = first; quad < first + kQuads; ++quad) {
          splitter.write(this->template codes<false>(index * kAmxRows + quad, v), to, v, quad);
        }
      }
    }
    if (index == kChunk / kAmxDepth - 1) this->next();
  }
  static INLINE F add(F sum, I dot, const Scale& scale, const InputBlock<kSuperBlock>& x) {
    return add_block(sum, dot, scale, x);
  }

 private:
  const Scale* scales_ = nullptr;
};

}  // namespace
}  // namespace shardline
