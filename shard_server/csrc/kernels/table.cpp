// Compiled once per instruction set. The headers keep everything in an unnamed namespace, so that
// the linker cannot hand one set's code to another.
#include "attention.h"
#include "embed.h"
#include "float_linear.h"
#include "parts.h"
#include "quantize.h"
#include "quantized_linear.h"
#include "rowwise.h"
#include "sample.h"

namespace shardline {
namespace {

void linear(ThreadPool& pool, const Linear& op, int rows) {
  const bool wide_blocks = op.weight.block == 32;
  switch (op.weight.storage) {
    case Storage::f32:
      return float_linear<float>(pool, op, rows);
    case Storage::f16:
      return float_linear<Half>(pool, op, rows);
    case Storage::bf16:
      return float_linear<Brain>(pool, op, rows);
    case Storage::u4:
      return (wide_blocks ? quantized_linear<4, 32> : quantized_linear<4, 16>)(pool, op, rows);
    case Storage::u8:
      return (wide_blocks ? quantized_linear<8, 32> : quantized_linear<8, 16>)(pool, op, rows);
  }
}

}  // namespace

extern const Kernels TABLE;
const Kernels TABLE = {ISA_NAME, kPanel,    linear, embed,    add_norm,   activate,
                       rope,     attention, sample, quantize, write_part, add_part};

}  // namespace shardline
