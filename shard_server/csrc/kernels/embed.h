// The embedding lookup. It dequantizes rows straight from the matmul's packed layout, so a tied LM
// head and embedding share one copy of the weights.
#pragma once

#include "fp8.h"
#include "int16_panel.h"

namespace shardline {
namespace {

template <class T>
void float_row(const Matrix& m, size_t row, float* out) {
  const T* at = reinterpret_cast<const T*>(m.data) + row / kPanel * m.depth * kPanel;
  for (int k = 0; k < m.depth; ++k)
    out[k] = load(at + k * kPanel, row % kPanel / kLanes)[row % kLanes];
}

void bf16_blocks_row(const Matrix& m, size_t row, float* out) {
  const int v = row % kPanel / kLanes, lane = row % kLanes;
  Int16Panel panel(m, row / kPanel);
  for (int first = 0; first < m.inputs; first += kInt16BlockSize, panel.next()) {
    const float scale = panel.scale(v).scale[lane];
    for (int k = 0; k < std::min(kInt16BlockSize, m.inputs - first); ++k)
      out[first + k] = scale * ((Pairs)panel.codes(k / 2, v))[2 * lane + k % 2];
  }
  for (int64_t i = m.small_starts[row]; i < m.small_starts[row + 1]; ++i)
    out[m.small_weights[i] & 0xffff] = std::bit_cast<float>(m.small_weights[i] & 0xffff0000u);
}

void fp8_row(const Matrix& m, size_t row, float* out) {
  float_row<E4m3>(m, row, out);
  for (int k = 0; k < m.depth; ++k) {
    const size_t group = (k + m.group_size - m.first_group_size) / m.group_size;
    out[k] *= E4m3::kUnit * m.scales[group * round_up(m.outputs, 2 * kPanel) + row];
  }
}

template <Storage Kind>
void quantized_row(const Matrix& m, size_t row, float* out) {
  using Panel = PackedPanel<Kind, 16>;
  const int v = row % kPanel / kLanes, lane = row % kLanes;
  Panel panel(m, row / kPanel);
  for (int first = 0; first < m.depth; first += 16, panel.next()) {
    const Affine affine = panel.scale(v);
    for (int i = 0; i < 16; ++i) {
      const int code = (panel.codes(i / 4, v)[lane] >> i % 4 * 8 & 0xff) - Panel::kBias;
      const int k = m.gather ? m.gather[first + i] : first + i;
      if (k >= 0) out[k] = affine.scale[lane] * code + affine.offset[lane];
    }
  }
}

void embed(ThreadPool& pool, const Embed& op, int rows) {
  const Matrix& m = op.table;
  const auto read_row = m.storage == Storage::f32           ? float_row<float>
                        : m.storage == Storage::f16         ? float_row<Half>
                        : m.storage == Storage::bf16        ? float_row<BFloat16Pair>
                        : m.storage == Storage::bf16_blocks ? bf16_blocks_row
                        : m.storage == Storage::e4m3        ? fp8_row
                        : m.storage == Storage::e2m1        ? quantized_row<Storage::e2m1>
                        : m.storage == Storage::u4          ? quantized_row<Storage::u4>
                                                            : quantized_row<Storage::u8>;
  for_rows(pool, rows, 4 * m.inputs, [&](size_t row) {
    float* out = op.out + row * m.inputs;
    const int id = op.ids[row] - op.first_id;
    if (id >= 0 && id < m.outputs)
      read_row(m, id, out);
    else
      std::fill_n(out, m.inputs, 0.f);
    for (int k = 0; k < m.inputs; ++k) out[k] *= m.global_scale * op.scale;
  });
}

}  // namespace
}  // namespace shardline
