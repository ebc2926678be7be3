// Chooses the matmul kernel for a matrix.
#pragma once

#include <cstdlib>

#include "matmul_dense.h"
#include "matmul_float.h"
#include "matmul_fp8.h"
#include "matmul_quantized.h"
#if defined(ISA_AVX512)
#include "matmul_amx.h"
#endif

namespace shardline {
namespace {

// For the formats that have an AMX kernel.
template <Storage Kind, int Block, auto quantize>
MatmulKernel long_sum_kernel(const Matrix& m, [[maybe_unused]] bool amx) {
#if defined(ISA_AVX512)
  if (amx) return amx_kernel<Kind, Block, quantize>(m);
#endif
  return integer_kernel<Kind, Block>(m, quantize);
}

template <Storage Kind>
MatmulKernel super_block_kernel(const Matrix& m, bool amx) {
  return long_sum_kernel<Kind, kSuperBlock, quantize_row_super_blocks<super_block_format(Kind)>>(
      m, amx);
}

template <Storage Kind>
MatmulKernel short_sum_kernel(const Matrix& m) {
  return m.activation_block == 32 ? integer_kernel<Kind, 32>(m, quantize_row<32>)
                                  : integer_kernel<Kind, 16>(m, quantize_row<16>);
}

template <Storage Kind, int Block = table_block(Kind)>
MatmulKernel table_kernel(const Matrix& m) {
  using Panel = PackedPanel<Kind, Block>;
  constexpr int kSums = Panel::kNarrow ? kSumsPerLane : 1;
  return integer_kernel<Kind, Block>(m, quantize_row<Block, kSums, Panel::kExcess>);
}

template <Storage Kind>
MatmulKernel int16_kernel(const Matrix& m) {
  if constexpr (kHasInt16Dot) return integer_kernel<Kind, kInt16BlockBytes>(m, quantize_row_int16);
  std::abort();
}

MatmulKernel kernel_for(const Matrix& m, int rows, bool has_amx) {
  const bool amx = has_amx && amx_multiplies(m, rows);
  switch (m.storage) {
    case Storage::f32:
      return float_kernel<float>(m);
    case Storage::f16:
      return float_kernel<Half>(m);
    case Storage::bf16:
      return float_kernel<BFloat16Pair>(m);
    case Storage::bf16_blocks:
      return int16_kernel<Storage::bf16_blocks>(m);
    case Storage::dense_i16:
      if constexpr (kHasInt16Dot) return dense_kernel<int16_t>(m);
      std::abort();
    case Storage::dense_i8:
      return dense_kernel<int8_t>(m);
    case Storage::e4m3:
      return fp8_kernel(m);
    case Storage::mxfp4:
      return table_kernel<Storage::mxfp4>(m);
    case Storage::nvfp4:
      return table_kernel<Storage::nvfp4>(m);
    case Storage::iq4:
      return table_kernel<Storage::iq4>(m);
    case Storage::u4:
      if (m.activation_block == 128)
        return long_sum_kernel<Storage::u4, 128, quantize_row<128>>(m, amx);
      if (m.activation_block == 64)
        return long_sum_kernel<Storage::u4, 64, quantize_row<64>>(m, amx);
      return short_sum_kernel<Storage::u4>(m);
    case Storage::u5:
      return integer_kernel<Storage::u5, 32>(m, quantize_row<32>);
    case Storage::u8:
      return short_sum_kernel<Storage::u8>(m);
    case Storage::q2_k:
      return super_block_kernel<Storage::q2_k>(m, amx);
    case Storage::q3_k:
      return super_block_kernel<Storage::q3_k>(m, amx);
    case Storage::q4_k:
      return super_block_kernel<Storage::q4_k>(m, amx);
    case Storage::q5_k:
      return super_block_kernel<Storage::q5_k>(m, amx);
    case Storage::q6_k:
      return super_block_kernel<Storage::q6_k>(m, amx);
    case Storage::rotated:
      return long_sum_kernel<Storage::rotated, kRotatedBlock, quantize_row_rotated>(m, amx);
    default:
      std::abort();
  }
}

}  // namespace
}  // namespace shardline
