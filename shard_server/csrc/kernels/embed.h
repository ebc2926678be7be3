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
  const uint8_t* at =
      PackedPanel<Storage::bf16_blocks, kInt16BlockBytes>(m, row / kPanel).position();
  for (int k = 0; k < m.inputs; ++k) {
    const uint32_t bits = read<uint16_t>(at + (k / 2 * kPanel + row % kPanel) * 4 + k % 2 * 2);
    out[k] = std::bit_cast<float>(bits << 16);
  }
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
    const Affine affine = panel.affine(v);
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
