// The integer microkernel: a few rows of quantized activations times one panel.
//
// The dot product within a block is an exact integer, and the blocks are added in order, so the
// shape of a tile cannot change a result. The template parameter Block is the bytes of one row's
// block of activations.
#pragma once

#include <utility>

#include "quantize_inputs.h"
#include "quantized_panel.h"

namespace shardline {
namespace {

// Adds a block of one row to `sum`. `scaled` is its dot product times the activations' scale.
template <int Block>
INLINE F add_block(F sum, F scaled, const Affine& weights, const InputBlock<Block>& x) {
  return fmadd(scaled, weights.scale, fmadd(weights.offset, splat(x.sum), sum));
}
template <int Block>
INLINE F add_block(F sum, F scaled, F scale, const InputBlock<Block>&) {
  return fmadd(scaled, scale, sum);
}

// Adds `blocks` blocks to sums[row][vector], and advances the panel reader past them. In x, each
// kTileRows rows are `stride` blocks after the ones before.
template <int Rows, int Block, class Panel>
INLINE void quantized_tile(Panel& panel, const InputBlock<Block>* x, size_t stride, int blocks,
                           typename Panel::Sum (*__restrict sums)[2]) {
  constexpr bool kAllIntegers = std::is_same_v<typename Panel::Sum, I>;
  constexpr bool kNarrow = Panel::kCodes == Codes::narrow;
  // If a long block is unrolled further, it reads memory a quarter slower.
  constexpr int kUnrolled = Block <= 32 ? Block / 4 : kNarrow ? 8 : 4;
  // A long block would overflow 16-bit sums, so they are widened as it goes.
  constexpr bool kWidens = kNarrow && Block > 32 && kSumsPerLane == 2;
  const auto row = [&](int r) -> auto& { return x[r / kTileRows * stride + r % kTileRows]; };
  for (int block = 0; block < blocks; ++block, x += kTileRows, panel.next()) {
    I dots[Rows][2] = {}, earlier[Rows][2] = {};
    if constexpr (kAllIntegers || std::is_same_v<typename Panel::Scale, F>)
      UNROLL for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = I{} + row(r).start;
    _Pragma("GCC unroll 1") for (size_t from = 0; from < Block / 4; from += kUnrolled) {
      UNROLL for (int i = 0; i < kUnrolled; ++i) {
        const size_t quad = from + i;
        const I codes[2] = {panel.codes(quad, 0), panel.codes(quad, 1)};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto inputs = quad_of(row(r).values + 4 * from, i);
          UNROLL for (int v = 0; v < 2; ++v) {
            // Start a second sum before a 16-bit one could overflow.
            if (i == Panel::kQuadsPerSum) earlier[r][v] = std::exchange(dots[r][v], I{});
            dots[r][v] = dot<Panel::kCodes>(dots[r][v], codes[v], inputs);
            if (kWidens && i == kUnrolled - 1)
              earlier[r][v] += widen_sum(std::exchange(dots[r][v], I{}));
          }
        }
      }
    }
    const typename Panel::Scale weights[2] = {panel.scale(0), panel.scale(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        if constexpr (kAllIntegers) {
          sums[r][v] = add_scaled(sums[r][v], dots[r][v], weights[v]);
        } else {
          const IntegerScale& scale = row(r).scale;
          F scaled = kNarrow && !kWidens ? scale.times_sum(dots[r][v])
                                         : to_float((kWidens ? earlier : dots)[r][v]) * scale.value;
          if (Panel::kQuadsPerSum < kUnrolled) scaled += scale.times_sum(earlier[r][v]);
          if constexpr (Panel::kCodes == Codes::int16)
            sums[r][v] = fmadd(scaled, weights[v].scale, sums[r][v]);
          else
            sums[r][v] = add_block(sums[r][v], scaled, weights[v], row(r));
        }
      }
    }
  }
}

// A panel has only a line or two of each row, so the processor cannot foresee these.
INLINE void prefetch_outputs(const Matmul& matmul, size_t first, int count, int panel) {
  for (size_t row = first; row < first + count; ++row) {
    UNROLL for (int column = 0; column < kPanel; column += 16) {
      __builtin_prefetch(matmul.out + row * matmul.out_stride + panel * kPanel + column, 0, 2);
    }
  }
}

// Applies each row's activation scale, and stores one panel's outputs.
template <class Sum>
OUTLINE void store_rows(const Matmul& matmul, int first, int count, int panel, const Sum (*sums)[2],
                        const float* scales) {
  // As copies, these need not be read again after every store.
  const Matrix m = *matmul.weight;
  const Matmul own{&m, nullptr, matmul.out, matmul.out_stride};
  for (int r = 0; r < count; ++r) {
    UNROLL for (int v = 0; v < 2; ++v) {
      const int column = panel * kPanel + v * kLanes;
      F sum = __builtin_convertvector(sums[r][v], F);
      if (m.scales) sum *= load(m.scales + column);
      store_output(own, first + r, column, sum * scales[r]);
    }
  }
}

}  // namespace
}  // namespace shardline
