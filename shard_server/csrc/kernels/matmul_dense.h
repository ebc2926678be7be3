// The matmul of encoders and vision towers, in int16 or int8. They always have many rows, so
// arithmetic bounds them, not memory. The weights therefore need no decoding, and the integer sums
// run over long blocks with a symmetric scale on each side. ops/cpu/dense.py describes the bytes.
//
// In int16 the scales come from 2-norms, so that no sum can overflow. In int8 both sides are
// rotated first, as one outlier would otherwise leave few levels for the rest of its block.
#pragma once

#include "float_tile.h"
#include "kv_store.h"
#include "rotated_panel.h"

namespace shardline {
namespace {

struct DenseScale {
  float scale;
  int32_t start;  // of each dot product; it cancels the bias of unsigned codes
};

// T is int16_t or int8_t. A prepared row is its values, and then a DenseScale for each block.
template <class T>
struct DenseSizes {
  size_t values_bytes, row_bytes, panel_bytes;

  explicit DenseSizes(const Matrix& m) : values_bytes(m.depth * sizeof(T)) {
    const int blocks = ceil_div(m.depth, m.group_size);
    row_bytes = values_bytes + round_up(blocks * sizeof(DenseScale), 64);
    panel_bytes = (values_bytes + blocks * sizeof(float)) * kPanel;
  }
};

// Magnitudes are compared as integers, so that a NaN is the largest, and spoils the row's outputs.
INLINE float largest_of(I maxima) {
  return std::max(std::bit_cast<float>(reduce(maxima, kMax)), 1e-30f);
}

// `count` is a multiple of kRotation, and may reach past the `inputs` that x has.
INLINE DenseScale quantize_dense(const float* x, const float*, int inputs, int count, int16_t* to) {
  I maxima{};
  for (int i = 0; i < count; i += kLanes) maxima = kMax(maxima, (I)abs(load_n(x + i, inputs - i)));
  const float largest = largest_of(maxima), inverse = 1 / largest;
  F squares[2] = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    UNROLL for (int v = 0; v < 2; ++v) {
      const F value = load_n(x + i + v * kLanes, inputs - i - v * kLanes) * inverse;
      squares[v] = fmadd(value, value, squares[v]);
    }
  }
  const float norm = std::sqrt(std::max(1.f, sum_lanes(squares[0] + squares[1])));
  const float steps = std::min<float>(kInt16Norm / norm, INT16_MAX);
  for (int i = 0; i < count; i += kLanes)
    write(to + i, to_int16(load_n(x + i, inputs - i), inverse * steps));
  return {largest / steps, 0};
}

INLINE DenseScale quantize_dense(const float* x, const float* gain, int inputs, int count,
                                 int8_t* to) {
  alignas(64) float rotated[kDenseBlock];
  const float largest = rotate_row(x, gain, std::min(inputs, count), rotated);
  U sums{};
  for (int i = 0; i < count; i += kLanes) {
    const F shifted = fmadd(load(rotated + i), splat(127 / largest), splat(kRounder));
    to_u8(to + i, (I)shifted);
    sums += (U)shifted - (U)splat(kRounder);
  }
  return {largest / 127, int32_t(uint32_t(kWideBias - 128) * reduce(sums, kSum))};
}

template <class T>
void quantize_row_dense(const Matmul& matmul, int row) {
  const Matrix& m = *matmul.weight;
  const DenseSizes<T> sizes(m);
  char* to = static_cast<char*>(matmul.prepared) + row * sizes.row_bytes;
  DenseScale* scales = reinterpret_cast<DenseScale*>(to + sizes.values_bytes);
  for (int k = 0; k < m.depth; k += kDenseBlock)
    *scales++ = quantize_dense(matmul.x + size_t(row) * m.inputs + k, m.gain ? m.gain + k : nullptr,
                               m.inputs - k, std::min(kDenseBlock, m.depth - k),
                               reinterpret_cast<T*>(to) + k);
}

constexpr int kDenseVectors = tile_vectors(kFloatRows), kDensePanels = kDenseVectors / 2;

// Computes Rows rows of kDensePanels panels. It prefetches a line from `upcoming` for every 16
// bytes of a row.
template <int Rows, class T>
OUTLINE void dense_tile(const Matmul& matmul, int row, int panel, const uint8_t* upcoming) {
  constexpr Codes kCodes = sizeof(T) == 2 ? Codes::int16 : Codes::wide;
  const Matrix m = *matmul.weight;  // as copies, these need not be read again after every store
  const Matmul own{&m, nullptr, matmul.out, matmul.out_stride};
  const DenseSizes<T> sizes(m);
  const int8_t* x = static_cast<const int8_t*>(matmul.prepared) + row * sizes.row_bytes;
  const int8_t *const end = x + sizes.values_bytes, *scales = end;
  const uint8_t* weights = m.data + panel * sizes.panel_bytes;
  const auto scale_of = [&](int r) { return read<DenseScale>(scales + r * sizes.row_bytes); };
  const auto vector = [&](int v) {
    return weights + v / 2 * sizes.panel_bytes + v % 2 * sizeof(I);
  };
  UNROLL for (int r = 0; r < Rows; ++r) {
    prefetch<kDenseVectors * sizeof(F)>(own.out + size_t(row + r) * own.out_stride +
                                        panel * kPanel);
  }
  F totals[Rows][kDenseVectors];
  for (bool first = true; x < end; first = false, scales += sizeof(DenseScale)) {
    I sums[Rows][kDenseVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kDenseVectors; ++v) sums[r][v] = I{} + scale_of(r).start;
    }
    const int8_t* const stop = x + std::min<size_t>(kDenseBlock * sizeof(T), end - x);
    do {
      __builtin_prefetch(upcoming, 0, 2), upcoming += 64;
      UNROLL for (int word = 0; word < 4; ++word, weights += 2 * sizeof(I)) {
        I codes[kDenseVectors];
        UNROLL for (int v = 0; v < kDenseVectors; ++v) codes[v] = read<I>(vector(v));
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto inputs = quad_of(x + r * sizes.row_bytes, word);
          UNROLL for (int v = 0; v < kDenseVectors; ++v) {
            sums[r][v] = dot<kCodes>(sums[r][v], codes[v], inputs);
          }
        }
      }
    } while ((x += 16) < stop);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kDenseVectors; ++v) {
        const F scaled = to_float(sums[r][v]) * scale_of(r).scale;
        totals[r][v] = fmadd(scaled, read<F>(vector(v)), first ? F{} : totals[r][v]);
      }
    }
    weights += 2 * sizeof(I);
  }
  for (int v = 0; v < kDenseVectors; ++v) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      store_output(own, row + r, panel * kPanel + v * kLanes, totals[r][v]);
    }
  }
}

template <class T>
MatmulKernel dense_kernel(const Matrix& m) {
  const auto run = [](const Matmul& matmul, const MatmulTask& task) {
    const DenseSizes<T> sizes(*matmul.weight);
    const int end = task.first_row + task.rows;
    for (int panel = task.first_panel; panel < task.end_panel; panel += kDensePanels) {
      // The first tiles share out the prefetching of the next panels.
      const uint8_t* next = matmul.weight->data + (panel + kDensePanels) * sizes.panel_bytes;
      for (int row = task.first_row, tile = 0; row < end; row += kFloatRows, ++tile) {
        const size_t share =
            std::min(tile * 4 * sizes.values_bytes, kDensePanels * sizes.panel_bytes);
        with_constant<kFloatRows>(
            end - row, [&](auto rows) { dense_tile<rows(), T>(matmul, row, panel, next + share); });
      }
    }
  };
  const DenseSizes<T> sizes(m);
  return {.prepare = quantize_row_dense<T>,
          .run = run,
          .row_bytes = sizes.row_bytes,
          .panel_bytes = sizes.panel_bytes,
          .max_rows = std::max<int>(96, 262144 / sizes.row_bytes),
          .tile_rows = kFloatRows,
          .tile_panels = kDensePanels};
}

}  // namespace
}  // namespace shardline
