// A packed weight matrix, as the kernels see it.
#pragma once

#include <cstdint>

namespace shardline {

// How a weight's values are stored. u4, u5 and u8 are integer codes, and e4m3 is FP8.
// bf16_blocks is bfloat16 laid out for kernels/int16_panel.h, and rotated is the format of
// kernels/rotated_panel.h. mxfp4, nvfp4 and iq4 are those of kernels/table_panel.h. q2_k to q6_k
// are GGUF's K-quants. dense_i16 and dense_i8 are those of kernels/matmul_dense.h.
enum class Storage {
  f32,
  f16,
  bf16,
  bf16_blocks,
  u4,
  u8,
  mxfp4,
  e4m3,
  rotated,
  u5,
  nvfp4,
  iq4,
  dense_i16,
  dense_i8,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k
};

constexpr bool has_table(Storage storage) {
  return storage == Storage::mxfp4 || storage == Storage::nvfp4 || storage == Storage::iq4;
}
// For those: the inputs that share a scale, and that scale's size.
constexpr int table_block(Storage storage) { return storage == Storage::nvfp4 ? 16 : 32; }
constexpr int table_scale_bytes(Storage storage) { return storage == Storage::iq4 ? 2 : 1; }

constexpr int kDenseBlock = 384;  // the inputs that share a scale in dense_i16 and dense_i8

constexpr int kSuperBlock = 256;

// A K-quant, which kernels/super_block_panel.h explains. This mirrors weights/super_blocks.py.
struct SuperBlockFormat {
  int bits;        // of a code
  int sub_block;   // inputs that share a sub-scale
  int field_bits;  // of a sub-scale or a min
  bool has_mins;

  // These two are for one output of one super-block.
  constexpr int fields() const { return (1 + has_mins) * kSuperBlock / sub_block; }
  constexpr int header_bytes() const { return (1 + has_mins) * 2 + fields() * field_bits / 8; }
};

constexpr bool has_super_blocks(Storage storage) { return storage >= Storage::q2_k; }
constexpr SuperBlockFormat super_block_format(Storage storage) {
  constexpr SuperBlockFormat kFormats[] = {
      {2, 16, 4, true}, {3, 16, 6, false}, {4, 32, 6, true}, {5, 32, 6, true}, {6, 16, 8, false}};
  return kFormats[int(storage) - int(Storage::q2_k)];
}

// A weight [outputs, inputs], repacked into panels of Kernels::panel_width outputs each.
// ops/cpu/packing.py describes the bytes.
struct Matrix {
  const uint8_t* data;
  Storage storage;
  int outputs, inputs;
  int depth;             // inputs as stored, with every group padded to whole blocks
  int group_size;        // inputs that share a weight scale
  int activation_block;  // inputs that share an activation scale; 0 if activations stay floats
  // A weight is scale * (code - zero * zero_step). If this is 0, it is scale * code + offset.
  float zero_step;
  float global_scale;  // multiplies every group's scale, which keeps those in float16's range
  // [depth]: the input that each stored column multiplies, or -1 for padding. This serves act-order
  // and uneven groups, and is null if the columns are in order.
  const int32_t* gather;
  const float* bias;  // padded to whole panels, or null
  // FP8: [groups, outputs padded to two panels]. Rotated and NVFP4: [padded outputs]. Else null.
  const float* scales;
  int first_group_size;  // FP8 and K-quants: less than group_size if the shard starts inside a
                         // group
  // Only for looking rows up in bf16_blocks: the weights that are too small for their integer to be
  // exact. Each is its bfloat16 above its column. Row r has those from small_starts[r] on.
  const int64_t* small_starts;
  const uint32_t* small_weights;
  const float* gain;  // rotated only: [inputs]
};

// How many int8 multiplies AMX takes for each weight and row, or 0 if the vector units are faster.
// They are for a few rows, and where floats interrupt the integer sums every 32 inputs.
constexpr int amx_multiplies(const Matrix& m, int rows) {
  if (rows < 12) return 0;
  if (m.storage == Storage::rotated || has_super_blocks(m.storage)) return 2;
  return m.storage == Storage::u4 && m.activation_block >= 64;
}

// The bytes of one value.
inline double bytes_of(Storage storage) {
  switch (storage) {
    case Storage::f32:
      return 4;
    case Storage::f16:
    case Storage::bf16:
    case Storage::dense_i16:
      return 2;
    case Storage::bf16_blocks:
      return 1.5;
    case Storage::u4:
      return 0.5;
    case Storage::u5:
      return 0.625;
    case Storage::rotated:
      return 0.5 + 1.0 / 16;
    default:
      return 1;
  }
}

// This includes the scales and zero points.
inline double bytes_per_weight(const Matrix& m) {
  if (has_super_blocks(m.storage)) {
    const SuperBlockFormat format = super_block_format(m.storage);
    return format.bits / 8.0 + double(format.header_bytes()) / kSuperBlock;
  }
  if (has_table(m.storage)) return 0.5 + double(table_scale_bytes(m.storage)) / m.group_size;
  if (m.storage == Storage::dense_i16 || m.storage == Storage::dense_i8)
    return bytes_of(m.storage) + 4.0 / m.group_size;
  const bool int16 = m.storage == Storage::bf16_blocks;
  const bool has_headers = m.activation_block && !m.gain;
  const double header = has_headers ? (int16 ? 1.0 : m.zero_step ? 3.0 : 4.0) / m.group_size : 0;
  return bytes_of(m.storage) + header;
}

}  // namespace shardline
