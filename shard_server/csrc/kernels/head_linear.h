// A matmul for each head, as latent attention needs before and after it attends.
#pragma once

#include "matmul.h"

namespace shardline {
namespace {

template <bool Amx>
void head_linear(ThreadPool& pool, const HeadLinear& op, int rows) {
  const size_t heads = op.weights.size(), inputs = op.weights[0][0].inputs;
  const size_t head_in = op.kept + inputs, head_out = op.kept + op.weights[0][0].outputs;
  const size_t out_width = heads * head_out + op.appended_width;
  // A matmul needs its rows next to each other.
  for_rows(pool, rows, heads * head_in / 4 + 1, [&](size_t row) {
    float* out = op.out + row * out_width;
    for (size_t head = 0; head < heads; ++head, out += head_out) {
      const float* x = op.x + (row * heads + head) * head_in;
      std::copy_n(x, op.kept, out);
      std::copy_n(x + op.kept, inputs, op.by_head + (head * rows + row) * inputs);
    }
    if (op.appended) std::copy_n(op.appended + row * op.appended_width, op.appended_width, out);
  });
  MatmulList matmuls(heads);
  for (size_t head = 0; head < heads; ++head)
    matmuls.add(op.weights[head], op.by_head + head * rows * inputs,
                op.out + head * head_out + op.kept, rows, out_width);
  matmuls.run(pool, {}, Amx);
}

}  // namespace
}  // namespace shardline
