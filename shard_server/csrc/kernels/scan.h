// The recurrence of the gated delta net and of Mamba2, one token at a time.
//
// The columns of a head's state [key_size, value_size] do not depend on each other. So a task takes
// a strip of kScanStrip columns through all the rows of one sequence, and the strip stays in the L1
// cache. A block of states is [heads, strips, key_size, kScanStrip], with the last strip padded.
#pragma once

#include <numeric>

#include "float_tile.h"
#include "qkv.h"

namespace shardline {
namespace {

constexpr int kStripVectors = kScanStrip / kLanes;

// What one head multiplies one token's vectors by.
struct ScanFactors {
  float decay, query, key;
  float write;  // the delta rule's beta, or Mamba2's time step
};

void scan_factors(const Scan& op, size_t row, ScanFactors* factors) {
  const bool delta_rule = !op.skip;
  const float* a = op.gates + row * op.gate_stride + delta_rule * op.heads;
  const float* qkv = op.qkv + row * op.qkv_width();
  const auto inverse_norm = [&](int head) {
    return 1 / std::sqrt(sum_of_squares(qkv + head * op.key_size, op.key_size) + 1e-6f);
  };
  for (int head = 0, per_key = op.heads / op.key_heads; head < op.heads; ++head) {
    const float x = a[head] + op.step_bias[head];
    const float step = std::clamp(x > 20 ? x : std::log1p(std::exp(x)), op.min_step, op.max_step);
    ScanFactors& f = factors[head] = {std::exp(op.decay_rates[head] * step), 1, 1, step};
    if (!delta_rule) continue;
    f.write = 1 / (1 + std::exp(-a[head - op.heads]));
    f.query = inverse_norm(head / per_key) / std::sqrt(float(op.key_size));
    f.key = inverse_norm(op.key_heads + head / per_key);
  }
}

// A decayed state soon holds denormal numbers, which some processors take 100 times as long for.
INLINE float without_denormals(float decay) { return decay < 1e-20f ? 0 : decay; }

// to = from * decay + key * update.T, and out = to.T @ query. With Predict, also
// predicted = to.T @ next_key, which saves the next token a pass. `upcoming` is prefetched.
template <bool Predict>
INLINE void update_strip(const float* from, float* to, int key_size, float decay, const float* key,
                         const float* query, const float* next_key,
                         const F (&update)[kStripVectors], F (&out)[kStripVectors],
                         F (&predicted)[kStripVectors], const float* upcoming) {
  UNROLL for (int v = 0; v < kStripVectors; ++v) out[v] = predicted[v] = F{};
  _Pragma("GCC unroll 2") for (size_t i = 0; i < size_t(key_size); ++i) {
    if constexpr (!Predict) prefetch<kScanStrip * sizeof(float)>(upcoming + i * kScanStrip);
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const size_t at = i * kScanStrip + v * kLanes;
      const F state = fmadd(splat(key[i]), update[v], load(from + at) * decay);
      store(to + at, state);
      out[v] = fmadd(splat(query[i]), state, out[v]);
      if constexpr (Predict) predicted[v] = fmadd(splat(next_key[i]), state, predicted[v]);
    }
  }
}

// Takes strip number `strip` of a block, counted over all heads, through rows [first, end).
void scan_strip(const Scan op, const ScanFactors* factors, int first, int end, int strip,
                const float* upcoming) {
  const int strips = ceil_div(op.value_size, kScanStrip), head = strip / strips;
  const int column = strip % strips * kScanStrip, columns = op.value_size - column;
  const size_t floats = op.key_size * kScanStrip, keys = op.key_heads * op.key_size;
  const auto in_block = [&](size_t block) {
    return op.states + (block * op.heads * strips + strip) * floats;
  };
  float* spare = static_cast<float*>(scratch(Scratch::task, floats * sizeof(float)));
  const float* state = op.state_in[first] >= 0 ? in_block(op.state_in[first]) : spare;
  if (state == spare) std::fill_n(spare, floats, 0.f);
  const float* query =
      op.qkv + first * op.qkv_width() + head / (op.heads / op.key_heads) * op.key_size;

  // The same sum as update_strip's, so that a chunk's first token gets the same bits as any other.
  F predicted[kStripVectors] = {};
  if (!op.skip)
    for (size_t i = 0; i < size_t(op.key_size); ++i) {
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        predicted[v] =
            fmadd(splat(query[keys + i]), load(state + i * kScanStrip + v * kLanes), predicted[v]);
      }
    }
  for (size_t row = first; row < size_t(end); ++row, query += op.qkv_width()) {
    const ScanFactors f = factors[row * op.heads + head];
    const float decay = without_denormals(f.decay);
    const float* value = op.qkv + row * op.qkv_width() + 2 * keys + head * op.value_size + column;
    F values[kStripVectors], update[kStripVectors], out[kStripVectors];
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      values[v] = load_n(value + v * kLanes, columns - v * kLanes);
      update[v] = op.skip ? values[v] * f.write
                          : (values[v] - predicted[v] * (decay * f.key)) * (f.write * f.key);
    }
    float* to = op.state_out[row] >= 0 ? in_block(op.state_out[row]) : spare;
    const float* key = query + keys;
    if (!op.skip && row + 1 < size_t(end))
      update_strip<true>(state, to, op.key_size, decay, key, query, key + op.qkv_width(), update,
                         out, predicted, nullptr);
    else
      update_strip<false>(state, to, op.key_size, decay, key, query, nullptr, update, out,
                          predicted, row + 1 < size_t(end) ? to : upcoming);
    state = to;
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      store_n(op.out + (row * op.heads + head) * op.value_size + column + v * kLanes,
              op.skip ? fmadd(values[v], splat(op.skip[head]), out[v]) : out[v] * f.query,
              columns - v * kLanes);
    }
  }
}

void scan(ThreadPool& pool, const Scan& op, int rows) {
  ScanFactors* factors =
      static_cast<ScanFactors*>(scratch(Scratch::shared, rows * op.heads * sizeof(ScanFactors)));
  for_rows(pool, rows, 256 * op.heads,
           [&](size_t row) { scan_factors(op, row, factors + row * op.heads); });
  int* starts = static_cast<int*>(scratch(Scratch::lists, (rows + 1) * sizeof(int)));
  int sequences = 0;
  for (int row = 0; row < rows; ++row)
    if (!row || op.state_in[row] != kContinueState) starts[sequences++] = row;
  starts[sequences] = rows;
  // A thread's tasks are then one stream through a state, and it has its share of every sequence.
  const int strips = op.heads * ceil_div(op.value_size, kScanStrip), tasks = strips * sequences;
  const int run = std::gcd(strips, ceil_div(strips, pool.size()));
  const auto locate = [&](int task) {
    return std::pair(task / run % sequences, task / (run * sequences) * run + task % run);
  };
  pool.run(tasks, [&](int task) {
    const auto [sequence, strip] = locate(task);
    const auto [next_sequence, next_strip] = locate(std::min(task + 1, tasks - 1));
    const size_t next_block = std::max(0, op.state_in[starts[next_sequence]]);
    scan_strip(op, factors, starts[sequence], starts[sequence + 1], strip,
               op.states + (next_block * strips + next_strip) * op.key_size * kScanStrip);
  });
}

}  // namespace
}  // namespace shardline
