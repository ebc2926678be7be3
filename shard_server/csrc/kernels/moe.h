// The MoE layer: top-k routing, then the experts' MLPs as two grouped matmuls. The rows are
// sorted by expert, so that each expert's weights are read once.
#pragma once

#include "matmul.h"
#include "rowwise.h"

namespace shardline {
namespace {

// Sets the choice scores of the experts outside the best groups to -infinity. A group scores the
// sum of its two best experts.
void keep_best_groups(const Moe& op, float* choice) {
  const int size = op.up.size() / op.groups;
  float* totals = choice + op.up.size();
  for (int group = 0; group < op.groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (int e = group * size; e < (group + 1) * size; ++e)
      second = std::max(second, std::min(best, choice[e])), best = std::max(best, choice[e]);
    totals[group] = best + second;
  }
  for (int group = 0; group < op.groups; ++group) {
    int better = 0;
    for (int other = 0; other < op.groups; ++other)
      better += totals[other] > totals[group] || (totals[other] == totals[group] && other < group);
    if (better >= op.top_groups) std::fill_n(choice + group * size, size, -kInfinity);
  }
}

// Selects a row's top_k experts and their routing weights. The lower id wins a tie. NaN logits
// still select valid experts, so they spoil only that row.
void route(const Moe& op, size_t row) {
  const int num_experts = op.up.size();
  float* scores = op.logits + row * num_experts;
  F maxima = splat(-kInfinity), exp_sums{};
  for (int e = 0; e < num_experts; e += kLanes)
    maxima = max(maxima, load_n(scores + e, num_experts - e, -kInfinity));
  const float max_logit = max_lanes(maxima);
  for (int e = 0; e < num_experts; e += kLanes) {
    const F logits = load_n(scores + e, num_experts - e, -kInfinity);
    const F score = op.sigmoid ? 1.f / (1.f + exp(-logits)) : exp(logits - max_logit);
    store_n(scores + e, score, num_experts - e);
    exp_sums += score;
  }
  float* choice = static_cast<float*>(scratch(Scratch::task, 2 * num_experts * sizeof(float)));
  for (int e = 0; e < num_experts; ++e)
    choice[e] = scores[e] + (op.score_correction_bias ? op.score_correction_bias[e] : 0);
  if (op.top_groups < op.groups) keep_best_groups(op, choice);
  int32_t* ids = op.ids + row * op.top_k;
  float *weights = op.weights + row * op.top_k, sum = 0;
  for (int j = 0; j < op.top_k; ++j) {
    int best = -1;
    float highest = 0;
    for (int e = 0; e < num_experts; ++e) {
      if ((best < 0 || choice[e] > highest) && std::find(ids, ids + j, e) == ids + j)
        best = e, highest = choice[e];
    }
    ids[j] = best;
    sum += weights[j] = scores[best];
  }
  const float denominator = op.renormalize ? sum : op.sigmoid ? 1 : sum_lanes(exp_sums);
  for (int j = 0; j < op.top_k; ++j)
    weights[j] = weights[j] / denominator * (op.scales ? op.scales[ids[j]] : 1);
}

template <bool Amx>
void moe(ThreadPool& pool, const Moe& op, int rows) {
  const int num_experts = op.up.size(), selections = rows * op.top_k;
  const size_t hidden_size = op.hidden_size, intermediate_size = op.intermediate_size;
  for_rows(pool, rows, num_experts * op.top_k, [&](size_t row) { route(op, row); });

  // A counting sort by expert. After it, `ids` holds each selection's row in `sorted_rows`, and
  // ends[e] is where expert e's rows end.
  int* ends = static_cast<int*>(scratch(Scratch::lists, (num_experts + 1) * sizeof(int)));
  std::fill_n(ends, num_experts + 1, 0);
  for (int selection = 0; selection < selections; ++selection) ++ends[op.ids[selection] + 1];
  for (int e = 0; e < num_experts; ++e) ends[e + 1] += ends[e];
  for (int selection = 0; selection < selections; ++selection)
    op.ids[selection] = ends[op.ids[selection]]++;
  for_rows(pool, selections, hidden_size / 4 + 1, [&](size_t selection) {
    std::copy_n(op.x + selection / op.top_k * hidden_size, hidden_size,
                op.sorted_rows + op.ids[selection] * hidden_size);
  });

  const auto grouped_matmul = [&](const std::vector<FusedMatrix>& weights, const float* x,
                                  size_t inputs, float* out, size_t outputs,
                                  const Prologue& prologue) {
    MatmulList matmuls(2 * num_experts);  // gate and up may differ in storage
    for (int e = 0, start = 0; e < num_experts; start = ends[e++])
      if (ends[e] > start)
        matmuls.add(weights[e], x + start * inputs, out + start * outputs, ends[e] - start);
    matmuls.run(pool, prologue, Amx);
  };
  const int up_width = (1 + op.gated) * intermediate_size;
  grouped_matmul(op.up, op.sorted_rows, hidden_size, op.gate_up, up_width, {});
  const Activate activation{.x = op.gate_up,
                            .up = op.gated ? op.gate_up + intermediate_size : nullptr,
                            .stride = up_width,
                            .up_stride = up_width,
                            .out = op.activated,
                            .width = op.intermediate_size,
                            .kind = op.activation};
  grouped_matmul(op.down, op.activated, intermediate_size, op.sorted_rows, hidden_size,
                 {{}, activation});

  // Each row sums its experts' results in the order of selection, which no other row can change.
  for_rows(pool, rows, op.top_k * hidden_size / 2 + 1, [&](size_t row) {
    for (int i = 0; i < op.hidden_size; i += kLanes) {
      F sum{};
      for (size_t selection = row * op.top_k; selection < (row + 1) * op.top_k; ++selection)
        sum =
            fmadd(load_n(op.sorted_rows + op.ids[selection] * hidden_size + i, op.hidden_size - i),
                  splat(op.weights[selection]), sum);
      store_n(op.out + row * hidden_size + i, sum, op.hidden_size - i);
    }
  });
}

}  // namespace
}  // namespace shardline
