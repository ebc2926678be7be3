// Sampling without a sort: each filter finds its threshold by selection, and the draw walks the
// survivors in the order of their ids. ops/reference/sample.py states the same rules plainly.
#pragma once

#include <bit>

#include "vector.h"

namespace shardline {
namespace {

struct Candidate {
  float key, weight;
  int32_t id;
};

// In [0, 1): the output of SplitMix64 at `position`, for a seed that went through it once.
double uniform(uint64_t seed, int position) {
  const auto mix = [](uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  };
  return (mix(mix(seed) + 0x9e3779b97f4a7c15 * (position + 1)) >> 11) * 0x1p-53;
}

float peak_of(const float* x, int count) {
  F peaks = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes)
    peaks = max(peaks, load_some(x + i, count - i, -kInfinity));
  return max_lanes(peaks);
}

// The sum of exp((x - peak) * scale); the terms go to `weights` unless that is null.
double mass_of(const float* x, int count, float peak, float scale, float* weights) {
  double mass = 0;
  for (int first = 0; first < count; first += 1024) {
    F part{};
    for (int i = first; i < std::min(count, first + 1024); i += kLanes) {
      const F weight = exp((load_some(x + i, count - i, -kInfinity) - peak) * scale);
      if (weights) store(weights + i, weight);
      part += weight;
    }
    mass += sum_lanes(part);
  }
  return mass;
}

// Calls visit(i) for each x[i] >= floor, in order. `floor` may rise meanwhile.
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
void largest(const float* x, int count, int k, Candidate* best) {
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

// The highest key such that the candidates at or above it weigh at least `target`. Reorders them.
float threshold(Candidate* begin, Candidate* end, double target) {
  const auto weigh = [](const Candidate* from, const Candidate* to) {
    double weight = 0;
    for (; from < to; ++from) weight += from->weight;
    return weight;
  };
  for (;;) {
    const float pivot = begin[(end - begin) / 2].key;
    Candidate* ties = std::partition(begin, end, [=](auto& c) { return c.key > pivot; });
    const double above = weigh(begin, ties);
    if (ties > begin && above >= target) {
      end = ties;
      continue;
    }
    begin = std::partition(ties, end, [=](auto& c) { return c.key == pivot; });
    target -= above + weigh(ties, begin);
    if (target <= 0 || begin == end) return pivot;
  }
}

// The candidates that are still in the running, in the order of their ids.
struct Survivors {
  Candidate *list, *spare;
  int count = 0;

  double mass() const {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += list[i].weight;
    return sum;
  }
  void keep_from(float key) {
    count = std::remove_if(list, list + count, [=](auto& c) { return c.key < key; }) - list;
  }
  void keep_mass(double target) {
    std::copy_n(list, count, spare);
    keep_from(threshold(spare, spare + count, target));
  }
  // Keeps those whose surprise is nearest the entropy.
  void keep_typical(float share) {
    const double sum = mass();
    double mean = 0;
    for (int i = 0; i < count; ++i) {
      list[i].key = std::log(list[i].weight);
      mean += list[i].key * (list[i].weight / sum);
    }
    for (int i = 0; i < count; ++i) list[i].key = -std::abs(list[i].key - mean);
    keep_mass(share * sum);
  }
  void write_logs(float* x, int vocab) const {
    std::fill_n(x, vocab, -kInfinity);
    for (int i = 0; i < count; ++i) x[list[i].id] = std::log(list[i].weight);
  }
  int draw(double point) const {
    point *= mass();
    int i = 0;
    while (i < count - 1 && (point -= list[i].weight) >= 0) ++i;
    return list[i].id;
  }
};

// `counts` has room for the vocabulary.
void penalize(const Sampling& s, const int32_t* history, int length, float* x, int32_t* counts) {
  if (s.repetition_penalty == 1 && s.presence_penalty == 0 && s.frequency_penalty == 0) return;
  for (int i = 0; i < length; ++i) counts[history[i]] = 0;
  for (int i = s.relative_frequency ? 0 : s.prompt_length; i < length; ++i) ++counts[history[i]];
  const float each = s.relative_frequency ? s.frequency_penalty / length : s.frequency_penalty;
  for (int i = 0; i < length; ++i) {
    const int id = history[i], count = counts[id];
    if (count < 0) continue;
    counts[id] = -1;
    x[id] = x[id] < 0 ? x[id] * s.repetition_penalty : x[id] / s.repetition_penalty;
    if (count) x[id] -= s.presence_penalty + each * count;
  }
}

void forbid(const uint32_t* allowed, int vocab, float* x) {
  for (int first = 0; first < vocab; first += 32) {
    const int count = std::min(32, vocab - first);
    uint32_t banned = ~allowed[first / 32];
    if (banned == ~0u) std::fill_n(x + first, count, -kInfinity), banned = 0;
    for (int i; banned && (i = std::countr_zero(banned)) < count; banned &= banned - 1)
      x[first + i] = -kInfinity;
  }
}

int choose(const Sampling& s, const float* x, int vocab, int position, float* weights,
           Survivors& survivors) {
  const float peak = peak_of(x, vocab);
  if (!std::isfinite(peak)) return -1;
  if (s.temperature == 0) {
    largest(x, vocab, 1, survivors.list);
    return survivors.list[0].id;
  }
  const double mass = mass_of(x, vocab, peak, 1 / s.temperature, weights);
  const bool top_k = s.top_k > 0 && s.top_k < vocab;
  float floor = 1e-37f;
  if (top_k) {
    largest(weights, vocab, s.top_k, survivors.spare);
    floor = std::max(floor, survivors.spare[s.top_k - 1].key);
  } else {
    // Tokens this light weigh less than 1 - top_p all together, so none is in the nucleus.
    floor = std::max({floor, s.min_p, float(0.99 * (1 - s.top_p) * mass / vocab)});
  }
  for_at_least(weights, vocab, floor,
               [&](int i) { survivors.list[survivors.count++] = {weights[i], weights[i], i}; });
  if (s.top_p < 1) survivors.keep_mass(s.top_p * (top_k ? survivors.mass() : mass));
  if (s.min_p > 0) survivors.keep_from(s.min_p);
  if (s.typical_p < 1) survivors.keep_typical(s.typical_p);
  return survivors.draw(uniform(s.seed, position));
}

void sample_row(const Sample& op, size_t row) {
  const Sampling& s = op.settings[op.slots[row]];
  const int32_t* history = op.history + size_t(op.slots[row]) * op.history_stride;
  const int position = op.positions[row], room = round_up(op.width, 16);
  const float* raw = op.logits + row * op.width;
  float* x =
      static_cast<float*>(scratch(Scratch::task, room * 2 * (sizeof(float) + sizeof(Candidate))));
  float* weights = x + room;
  Candidate* candidates = reinterpret_cast<Candidate*>(weights + room);

  const float* scores = raw;  // what the logprobs are taken from
  float peak = peak_of(raw, op.width);
  float log_mass = std::log(mass_of(raw, op.width, peak, 1, nullptr));
  op.tokens[row] = -1;
  if (!std::isfinite(log_mass)) return;

  int token;
  if (position < s.prompt_length) {
    token = history[position];
  } else {
    std::copy_n(raw, op.vocab, x);
    for (int i = op.bias_starts[row]; i < op.bias_starts[row + 1]; ++i)
      x[op.bias_ids[i]] += op.bias_values[i];
    penalize(s, history, position, x, reinterpret_cast<int32_t*>(candidates));
    if (op.mask_of[row] >= 0)
      forbid(op.masks + size_t(op.mask_of[row]) * ((op.vocab + 31) / 32), op.vocab, x);
    Survivors survivors{candidates, candidates + room};
    token = choose(s, x, op.vocab, position, weights, survivors);
    if (token < 0) return;
    if (s.processed_logprobs) {
      if (s.temperature != 0) survivors.write_logs(x, op.vocab);
      scores = x;
      peak = peak_of(x, op.vocab);
      log_mass = std::log(mass_of(x, op.vocab, peak, 1, nullptr));
    }
  }
  op.tokens[row] = token;
  op.logprobs[row] = scores[token] - peak - log_mass;
  if (s.top_logprobs) largest(scores, op.vocab, s.top_logprobs, candidates);
  for (int i = 0; i < s.top_logprobs; ++i) {
    op.top_ids[row * op.top_stride + i] = candidates[i].id;
    op.top_logprobs[row * op.top_stride + i] = candidates[i].key - peak - log_mass;
  }
}

void sample(ThreadPool& pool, const Sample& op, int rows) {
  pool.run(rows, [&](int row) { sample_row(op, row); });
}

}  // namespace
}  // namespace shardline
