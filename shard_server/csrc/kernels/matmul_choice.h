// Chooses the matmul kernel for a matrix.
#pragma once

#include "matmul_float.h"
#include "matmul_fp8.h"
#include "matmul_quantized.h"

namespace shardline {
namespace {

MatmulKernel kernel_for(const Matrix& m) {
  switch (m.storage) {
    case Storage::f32:
      return float_kernel<float>(m);
    case Storage::f16:
      return float_kernel<Half>(m);
    case Storage::bf16:
      return float_kernel<BFloat16Pair>(m);
    case Storage::bf16_blocks:
      return int16_kernel<Storage::bf16_blocks>(m);
    case Storage::e4m3:
      return fp8_kernel(m);
    case Storage::u4:
      return quantized_kernel<Storage::u4>(m);
    case Storage::e2m1:
      return quantized_kernel<Storage::e2m1>(m);
    case Storage::rotated:
      return integer_kernel<Storage::rotated, kRotatedBlock>(m, quantize_row_rotated);
    default:
      return quantized_kernel<Storage::u8>(m);
  }
}

}  // namespace
}  // namespace shardline
