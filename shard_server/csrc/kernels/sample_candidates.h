// The sampler's filters. Each finds its threshold by selection, with no sort.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// A token. Filters rank by `key`, and `weight` is its unnormalized probability.
struct Candidate {
  float key, weight;
  int32_t id;
};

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

}  // namespace
}  // namespace shardline
