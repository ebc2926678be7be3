// The embedding lookup. It dequantizes rows straight from the matmul's packed layout, so a tied LM
// head and embedding share one copy of the weights.
#pragma once

#include "fp8.h"
#include "int16_panel.h"
#include "super_block_panel.h"
#include "table_panel.h"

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

template <Storage Kind, int Block = 16>
void quantized_row(const Matrix& m, size_t row, float* out) {
  using Panel = PackedPanel<Kind, Block>;
  const int v = row % kPanel / kLanes, lane = row % kLanes;
  Panel panel(m, row / kPanel);
  for (int first = 0; first < m.depth; first += Block, panel.next()) {
    const Affine affine = panel.scale(v);
    for (int i = 0; i < Block; ++i) {
      const int code = (panel.codes(i / 4, v)[lane] >> i % 4 * 8 & 0xff) - Panel::kBias;
      const int k = m.gather ? m.gather[first + i] : first + i;
      if (k >= 0) out[k] = affine.scale[lane] * code + affine.offset[lane];
    }
  }
}

template <Storage Kind, int Block = table_block(Kind)>
void table_row(const Matrix& m, size_t row, float* out) {
  using Panel = PackedPanel<Kind, Block>;
  const int v = row % kPanel / kLanes, lane = row % kLanes;
  Panel panel(m, row / kPanel);
  for (int first = 0; first < m.depth; first += Block, panel.next()) {
    const float scale = panel.scale(v)[lane] * (m.scales ? m.scales[row] : 1);
    for (int i = 0; i < Block; ++i) {
      const int entry = (panel.codes(i / 4, v)[lane] >> i % 4 * 8 & 0xff) - Panel::kBias;
      const int k = m.gather ? m.gather[first + i] : first + i;
      if (k >= 0) out[k] = scale * entry;
    }
  }
}

template <Storage Kind>
void super_block_row(const Matrix& m, size_t row, float* out) {
  using Panel = PackedPanel<Kind, kSuperBlock>;
  constexpr SuperBlockFormat kFormat = Panel::kFormat;
  const int v = row % kPanel / kLanes, lane = row % kLanes;
  Panel panel(m, row / kPanel);
  for (int first = -skipped_inputs(m); first < m.inputs; first += kSuperBlock, panel.next()) {
    const auto header = panel.scale(v);
    for (int k = std::max(0, -first); k < std::min(kSuperBlock, m.inputs - first); ++k) {
      const int step = k / Panel::kStep, second = k / kFormat.sub_block % 2;
      const int i = k % kFormat.sub_block;
      const int at = kSumsPerLane == 2 ? step * Panel::kStep + i / 2 * 4 + second * 2 + i % 2 : k;
      const int code = panel.codes(at / 4, v)[lane] >> at % 4 * 8 & 0xff;
      const auto field = [&](int pair) { return int16_t(header.pairs[pair][lane] >> 16 * second); };
      const float scale = header.scale[lane] * field(step);
      if constexpr (kFormat.has_mins)
        out[first + k] = scale * code + header.min_scale[lane] * field(Panel::kSteps + step);
      else
        out[first + k] = scale * (code - (1 << (kFormat.bits - 1)));
    }
  }
}

auto row_reader(Storage storage) -> void (*)(const Matrix&, size_t row, float* out) {
  switch (storage) {
    case Storage::f32:
      return float_row<float>;
    case Storage::f16:
      return float_row<Half>;
    case Storage::bf16:
      return float_row<BFloat16Pair>;
    case Storage::bf16_blocks:
      return bf16_blocks_row;
    case Storage::e4m3:
      return fp8_row;
    case Storage::mxfp4:
      return table_row<Storage::mxfp4>;
    case Storage::nvfp4:
      return table_row<Storage::nvfp4>;
    case Storage::iq4:
      return table_row<Storage::iq4>;
    case Storage::u4:
      return quantized_row<Storage::u4>;
    case Storage::u5:
      return quantized_row<Storage::u5, 32>;
    case Storage::q2_k:
      return super_block_row<Storage::q2_k>;
    case Storage::q3_k:
      return super_block_row<Storage::q3_k>;
    case Storage::q4_k:
      return super_block_row<Storage::q4_k>;
    case Storage::q5_k:
      return super_block_row<Storage::q5_k>;
    case Storage::q6_k:
      return super_block_row<Storage::q6_k>;
    default:
      return quantized_row<Storage::u8>;
  }
}

void embed(ThreadPool& pool, const Embed& op, int rows) {
  const Matrix& m = op.table;
  const auto read_row = row_reader(m.storage);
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
