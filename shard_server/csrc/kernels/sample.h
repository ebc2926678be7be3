// Samples one token from each row of logits, and gives its logprobs. Nothing is sorted: each filter
// finds its threshold by selection, and the draw walks the remaining tokens in the order of their
// ids. ops/reference/sample.py has the same rules in plain torch.
#pragma once

#include <bit>

#include "vector.h"

namespace shardline {
namespace {

// A token. Filters rank by `key`, and `weight` is its unnormalized probability.
struct Candidate {
  float key, weight;
  int32_t id;
};

// A random number in [0, 1) that depends only on the seed and the position. It is output number
// `position` of SplitMix64, started from the hashed seed.
double uniform(uint64_t seed, int position) {
  const auto mix = [](uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  };
  return (mix(mix(seed) + 0x9e3779b97f4a7c15 * (position + 1)) >> 11) * 0x1p-53;
}

float max_of(const float* x, int count) {
  F maxima = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes)
    maxima = max(maxima, load_n(x + i, count - i, -kInfinity));
  return max_lanes(maxima);
}

// Gives the sum of exp((x - max_logit) * scale). Each exponential also goes to `weights`, unless
// that is null.
double exp_sum_of(const float* x, int count, float max_logit, float scale, float* weights) {
  double exp_sum = 0;
  for (int first = 0; first < count; first += 1024) {
    F partial{};
    for (int i = first; i < std::min(count, first + 1024); i += kLanes) {
      const F weight = exp((load_n(x + i, count - i, -kInfinity) - max_logit) * scale);
      if (weights) store(weights + i, weight);
      partial += weight;
    }
    exp_sum += sum_lanes(partial);
  }
  return exp_sum;
}

// Calls visit(i) for each x[i] >= floor, in order. `visit` may raise `floor`.
template <class Visit>
INLINE void for_at_least(const float* x, int count, const float& floor, const Visit& visit) {
  for (int first = 0; first < count; first += kPanel) {
    const int end = std::min(count, first + kPanel);
    if (end - first == kPanel && max_lanes(max(load(x + first), load(x + first + kLanes))) < floor)
      continue;
    for (int i = first; i < end; ++i)
      if (x[i] >= floor) visit(i);
  }
}

// Leaves the k largest in best[0, k), largest first; the lower id wins a tie.
void select_top_k(const float* x, int count, int k, Candidate* best) {
  const auto better = [](const Candidate& a, const Candidate& b) {
    return a.key > b.key || (a.key == b.key && a.id < b.id);
  };
  int size = 0;
  float floor = -kInfinity;
  for_at_least(x, count, floor, [&](int i) {
    if (size == k) {
      if (x[i] == floor) return;
      std::pop_heap(best, best + size--, better);
    }
    best[size++] = {x[i], 0, i};
    std::push_heap(best, best + size, better);
    if (size == k) floor = best[0].key;
  });
  std::sort_heap(best, best + size, better);
}

// A weighted quickselect. It gives the highest key such that the candidates at or above it weigh at
// least `target`, and reorders them.
float threshold(Candidate* begin, Candidate* end, double target) {
  const auto weight_of = [](const Candidate* from, const Candidate* to) {
    double weight = 0;
    for (; from < to; ++from) weight += from->weight;
    return weight;
  };
  for (;;) {
    const float pivot = begin[(end - begin) / 2].key;
    Candidate* ties = std::partition(begin, end, [=](auto& c) { return c.key > pivot; });
    const double above = weight_of(begin, ties);
    if (ties > begin && above >= target) {
      end = ties;
      continue;
    }
    begin = std::partition(ties, end, [=](auto& c) { return c.key == pivot; });
    target -= above + weight_of(ties, begin);
    if (target <= 0 || begin == end) return pivot;
  }
}

// The tokens that have passed the filters so far, in the order of their ids. `spare` is workspace.
struct Candidates {
  Candidate *list, *spare;
  int count = 0;

  double total_weight() const {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += list[i].weight;
    return sum;
  }
  void keep_at_least(float key) {
    count = std::remove_if(list, list + count, [=](auto& c) { return c.key < key; }) - list;
  }
  void keep_top_weight(double target) {
    std::copy_n(list, count, spare);
    keep_at_least(threshold(spare, spare + count, target));
  }
  // Typical sampling: keeps the tokens whose negative logprob is nearest the entropy.
  void keep_typical(float typical_p) {
    const double sum = total_weight();
    double mean = 0;
    for (int i = 0; i < count; ++i) {
      list[i].key = std::log(list[i].weight);
      mean += list[i].key * (list[i].weight / sum);
    }
    for (int i = 0; i < count; ++i) list[i].key = -std::abs(list[i].key - mean);
    keep_top_weight(typical_p * sum);
  }
  void write_log_weights(float* x, int vocab) const {
    std::fill_n(x, vocab, -kInfinity);
    for (int i = 0; i < count; ++i) x[list[i].id] = std::log(list[i].weight);
  }
  int draw(double point) const {
    point *= total_weight();
    int i = 0;
    while (i < count - 1 && (point -= list[i].weight) >= 0) ++i;
    return list[i].id;
  }
};

// Applies the repetition, presence and frequency penalties to the logits x. `counts` is workspace
// with an entry for every token id. With relative_frequency, as in TGI, the prompt counts too, and
// counts are divided by the length.
void apply_penalties(const Sampling& params, const int32_t* history, int length, float* x,
                     int32_t* counts) {
  if (params.repetition_penalty == 1 && params.presence_penalty == 0 &&
      params.frequency_penalty == 0)
    return;
  for (int i = 0; i < length; ++i) counts[history[i]] = 0;
  for (int i = params.relative_frequency ? 0 : params.prompt_length; i < length; ++i)
    ++counts[history[i]];
  const float frequency_penalty =
      params.relative_frequency ? params.frequency_penalty / length : params.frequency_penalty;
  for (int i = 0; i < length; ++i) {
    const int id = history[i], count = counts[id];
    if (count < 0) continue;
    counts[id] = -1;
    x[id] = x[id] < 0 ? x[id] * params.repetition_penalty : x[id] / params.repetition_penalty;
    if (count) x[id] -= params.presence_penalty + frequency_penalty * count;
  }
}

// Sets the logits of the tokens that a grammar does not allow to -infinity.
void apply_mask(const uint32_t* allowed, int vocab, float* x) {
  for (int first = 0; first < vocab; first += 32) {
    const int count = std::min(32, vocab - first);
    uint32_t banned = ~allowed[first / 32];
    if (banned == ~0u) std::fill_n(x + first, count, -kInfinity), banned = 0;
    for (int i; banned && (i = std::countr_zero(banned)) < count; banned &= banned - 1)
      x[first + i] = -kInfinity;
  }
}

// Applies the temperature, top-k, top-p, min-p and typical-p in that order, and draws a token.
// Gives -1 if the largest logit is not finite.
int sample_token(const Sampling& params, const float* x, int vocab, int position, float* weights,
                 Candidates& kept) {
  const float max_logit = max_of(x, vocab);
  if (!std::isfinite(max_logit)) return -1;
  if (params.temperature == 0 || params.top_k == 1) {  // greedy, even among ties
    select_top_k(x, vocab, 1, kept.list);
    kept.list[kept.count++].weight = 1;
    return kept.list[0].id;
  }
  const double exp_sum = exp_sum_of(x, vocab, max_logit, 1 / params.temperature, weights);
  const bool top_k = params.top_k > 0 && params.top_k < vocab;
  float floor = 1e-37f;
  if (top_k) {
    select_top_k(weights, vocab, params.top_k, kept.spare);
    floor = std::max(floor, kept.spare[params.top_k - 1].key);
  } else {
    // All the tokens under this floor together weigh less than 1 - top_p, so none of them is in the
    // nucleus.
    floor = std::max({floor, params.min_p, float(0.99 * (1 - params.top_p) * exp_sum / vocab)});
  }
  for_at_least(weights, vocab, floor,
               [&](int i) { kept.list[kept.count++] = {weights[i], weights[i], i}; });
  if (params.top_p < 1)
    kept.keep_top_weight(params.top_p * (top_k ? kept.total_weight() : exp_sum));
  if (params.min_p > 0) kept.keep_at_least(params.min_p);
  if (params.typical_p < 1) kept.keep_typical(params.typical_p);
  return kept.draw(uniform(params.seed, position));
}

void sample_row(const Sample& op, size_t row) {
  const Sampling& params = op.settings[op.slots[row]];
  const int32_t* history = op.history + size_t(op.slots[row]) * op.history_stride;
  const int position = op.positions[row], padded = round_up(op.width, 16);
  const float* raw = op.logits + row * op.width;
  float* x =
      static_cast<float*>(scratch(Scratch::task, padded * 2 * (sizeof(float) + sizeof(Candidate))));
  float* weights = x + padded;
  Candidate* candidates = reinterpret_cast<Candidate*>(weights + padded);

  const float* scores = raw;  // what the logprobs are taken from
  float max_logit = max_of(raw, op.width);
  float log_exp_sum = std::log(exp_sum_of(raw, op.width, max_logit, 1, nullptr));
  op.tokens[row] = -1;
  if (!std::isfinite(log_exp_sum)) return;

  int token;
  if (position < params.prompt_length) {
    token = history[position];
  } else {
    std::copy_n(raw, op.vocab, x);
    for (int i = op.bias_starts[row]; i < op.bias_starts[row + 1]; ++i)
      x[op.bias_ids[i]] += op.bias_values[i];
    apply_penalties(params, history, position, x, reinterpret_cast<int32_t*>(candidates));
    if (op.mask_of[row] >= 0)
      apply_mask(op.masks + size_t(op.mask_of[row]) * ((op.vocab + 31) / 32), op.vocab, x);
    Candidates kept{candidates, candidates + padded};
    token = sample_token(params, x, op.vocab, position, weights, kept);
    if (token < 0) return;
    if (params.processed_logprobs) {
      if (params.temperature != 0) kept.write_log_weights(x, op.vocab);
      scores = x;
      max_logit = max_of(x, op.vocab);
      log_exp_sum = std::log(exp_sum_of(x, op.vocab, max_logit, 1, nullptr));
    }
  }
  op.tokens[row] = token;
  op.logprobs[row] = scores[token] - max_logit - log_exp_sum;
  if (params.top_logprobs) select_top_k(scores, op.vocab, params.top_logprobs, candidates);
  for (int i = 0; i < params.top_logprobs; ++i) {
    op.top_ids[row * op.top_stride + i] = candidates[i].id;
    op.top_logprobs[row * op.top_stride + i] = candidates[i].key - max_logit - log_exp_sum;
  }
}

void sample(ThreadPool& pool, const Sample& op, int rows) {
  pool.run(rows, [&](int row) { sample_row(op, row); });
}

}  // namespace
}  // namespace shardline
