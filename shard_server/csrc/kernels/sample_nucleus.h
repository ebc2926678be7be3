// Top-p for a flat distribution, whose nucleus holds much of the vocabulary. Listing and selecting
// so many tokens would take milliseconds, so vector passes first close in on the threshold.
#pragma once

#include "sample_candidates.h"
#include "sample_chunks.h"

namespace shardline {
namespace {

// Whether more than a 32nd of the logits are at least `least`.
bool is_flat(const Softmax& softmax, float least) {
  I counts{};
  for (int chunk = 0; chunk < softmax.num_chunks(); ++chunk) {
    if (softmax.chunks[chunk].max < least) continue;
    for (int i = chunk * kLogitChunk; i + kLanes <= softmax.end_of(chunk); i += kLanes)
      counts -= load(softmax.x + i) >= least;
  }
  return reduce(counts, kSum) > std::max(kLogitChunk, softmax.count / 32);
}

// Adds to totals[p] the weights in [first, end) that are at least floors[p].
template <int Floors>
INLINE void add_weights(const float* weights, int first, int end, const float* floors,
                        double* totals) {
  F sums[Floors] = {};
  for (int i = first; i < end; i += kLanes) {
    const F some = load(weights + i);
    UNROLL for (int p = 0; p < Floors; ++p) sums[p] += some >= floors[p] ? some : F{};
  }
  UNROLL for (int p = 0; p < Floors; ++p) totals[p] += sum_lanes(sums[p]);
}

// The highest weight, from `low` up, such that those at or above it add up to at least `target`.
float nucleus_floor(const float* weights, int count, float low, double target, Candidate* spare) {
  constexpr int kPivots = 7, kPasses = 3;
  float high = 2;
  double above_high = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    // Equal steps in a float's bits are about equal ratios.
    const int32_t start = std::bit_cast<int32_t>(low), span = std::bit_cast<int32_t>(high) - start;
    float pivots[kPivots];
    double totals[kPivots] = {};
    for (int p = 0; p < kPivots; ++p)
      pivots[p] = std::bit_cast<float>(start + span / (kPivots + 1) * (p + 1));
    for (int first = 0; first < count; first += kLogitChunk)
      add_weights<kPivots>(weights, first, std::min(count, first + kLogitChunk), pivots, totals);
    int p = 0;
    while (p < kPivots && totals[p] >= target) low = pivots[p++];
    if (p < kPivots) high = pivots[p], above_high = totals[p];
  }
  Candidate* end = spare;
  for (int i = 0; i < count; i += kLanes) {
    const F some = load(weights + i);
    if (max_lanes(some < high ? some : F{}) < low) continue;
    for (int lane = 0; lane < kLanes; ++lane)
      if (some[lane] >= low && some[lane] < high) *end++ = {some[lane], some[lane], i + lane};
  }
  return end == spare ? low : threshold(spare, end, target - above_high);
}

// Draws from the tokens that weigh at least `floor`, and are in the nucleus. `workspace` lends its
// memory.
int draw_from_nucleus(const Softmax& softmax, float floor, float top_p, double point,
                      const Candidates& workspace) {
  const int count = round_up(softmax.count, kLanes);
  float* weights = reinterpret_cast<float*>(workspace.list);
  for (int i = 0; i < count; i += kLanes)
    store(weights + i, softmax.weights(load_n(softmax.x + i, softmax.count - i, -kInfinity)));
  if (top_p < 1)
    floor = nucleus_floor(weights, count, floor, top_p * softmax.exp_sum, workspace.spare);
  double* reached = reinterpret_cast<double*>(workspace.spare);  // by the end of each chunk
  for (int chunk = 0; chunk < softmax.num_chunks(); ++chunk) {
    reached[chunk] = chunk ? reached[chunk - 1] : 0;
    add_weights<1>(weights, chunk * kLogitChunk, std::min(count, (chunk + 1) * kLogitChunk), &floor,
                   reached + chunk);
  }
  point *= reached[softmax.num_chunks() - 1];
  const int chunk = std::upper_bound(reached, reached + softmax.num_chunks() - 1, point) - reached;
  point -= chunk ? reached[chunk - 1] : 0;
  int last = -1;  // rounding can leave the point just past the end
  for (int i = chunk * kLogitChunk; i < softmax.end_of(chunk) && point >= 0; ++i)
    if (weights[i] >= floor) last = i, point -= weights[i];
  return last < 0 ? softmax.argmax() : last;
}

}  // namespace
}  // namespace shardline
