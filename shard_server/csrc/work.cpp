#include "work.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

namespace shardline {
namespace {

double bytes_of(KvType type) {
  if (type == KvType::float32) return 4;
  if (type == KvType::float16 || type == KvType::int16) return 2;
  return type == KvType::int4 ? 0.5 : 1;
}

void add(Work& work, const FusedMatrix& matrices, double reads, double rows, bool amx) {
  for (const Matrix& m : matrices) {
    const double size = double(m.outputs) * m.inputs;
    const bool int16 = m.storage == Storage::bf16_blocks || m.storage == Storage::dense_i16;
    work.bytes += reads * size * bytes_per_weight(m);
    if (const int multiplies = amx_multiplies(m, rows / reads); amx && multiplies)
      work.tiles += multiplies * rows * size;
    else
      (int16 ? work.shorts : m.activation_block ? work.integers : work.floats) += rows * size;
  }
}

}  // namespace

Work work_of(const Linear& op, int rows, bool amx) {
  Work work;
  add(work, op.weight, 1, rows, amx);
  return work;
}

// This estimates how many experts are read by assuming uniform routing.
Work work_of(const Moe& op, int rows, bool amx) {
  const double count = op.up.size(), used = count * (1 - std::pow(1 - op.top_k / count, rows));
  Work work;
  add(work, op.up[0], used, rows * op.top_k, amx);
  add(work, op.down[0], used, rows * op.top_k, amx);
  return work;
}

// A KV block that several sequences share counts once.
Work work_of(const Attention& op, int rows, bool) {
  Work work;
  const bool as_integers = op.kv_type == KvType::int16 || op.kv_type == KvType::int8;
  std::unordered_set<int> blocks;
  for (int row = 0; row < rows; ++row) {
    const int first = window_start(op, row), last = op.last_keys[row];
    const int32_t* table = op.block_tables + size_t(op.slots[row]) * op.table_stride;
    const bool same_sequence = row && op.slots[row] == op.slots[row - 1];
    blocks.insert(table + (same_sequence ? last : first) / kKvBlockSize,
                  table + last / kKvBlockSize + 1);
    (as_integers ? work.shorts : work.floats) +=
        double(last + 1 - first) * op.heads * (op.head_size + op.value_size());
  }
  work.bytes = (op.latent ? 1.0 : 2.0) * blocks.size() * kKvBlockSize * op.kv_heads * op.head_size *
               bytes_of(op.kv_type);
  return work;
}

Work work_of(const FullAttention& op, int rows, bool) {
  double pairs = 0;
  for (int row = 0; row < rows; ++row) pairs += op.segments[2 * row + 1] - op.segments[2 * row];
  Work work;
  (op.exact ? work.floats : work.shorts) = 2 * pairs * op.heads * op.head_size;
  return work;
}

Work work_of(const HeadLinear& op, int rows, bool amx) {
  Work work;
  for (const FusedMatrix& head : op.weights) add(work, head, 1, rows, amx);
  return work;
}

Work work_of(const Scan& op, int rows, bool) {
  int states = 0;  // read or written
  for (int row = 0; row < rows; ++row) states += (op.state_in[row] >= 0) + (op.state_out[row] >= 0);
  const double size = double(op.heads) * op.key_size * op.value_size;
  return {.bytes = 4 * size * states, .floats = rows * size * (op.skip ? 3 : 4)};
}

Work work_of(const ShortConv& op, int rows, bool) {
  int states = 0;  // read or written
  for (int row = 0; row < rows; ++row) states += (op.state_in[row] >= 0) + (op.state_out[row] >= 0);
  Work work;
  work.bytes = 4.0 * op.channels * (op.kernel_size + double(states) * (op.kernel_size - 1));
  work.floats = double(rows) * op.channels * op.kernel_size;
  return work;
}

std::string name_of(const Linear& op) {
  int outputs = 0;
  for (const Matrix& m : op.weight) outputs += m.outputs;
  return "linear " + std::to_string(op.weight[0].inputs) + " to " + std::to_string(outputs);
}

}  // namespace shardline
