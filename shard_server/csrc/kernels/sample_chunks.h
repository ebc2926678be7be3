// The softmax of a row of logits, in chunks that any thread can compute. The rest of sampling then
// reads little more than a few chunks.
#pragma once

#include <cfloat>

#include "vector.h"

namespace shardline {
namespace {

constexpr int kLogitChunk = 1024;

// Logits x [count], times `scale`, which is 1 / temperature. Call summarize() for every chunk, and
// then combine().
struct Softmax {
  struct Chunk {
    float max, exp_sum;  // the sum is relative to this chunk's max
  };

  const float* x;
  int count;
  float scale;  // if it is 0, only the maxima are computed
  Chunk* chunks;
  float max_logit = -kInfinity;
  double exp_sum = 0;

  int num_chunks() const { return ceil_div(count, kLogitChunk); }
  int end_of(int chunk) const { return std::min(count, (chunk + 1) * kLogitChunk); }
  F weights(F logits) const { return exp((logits - max_logit) * scale); }
  float weight(float logit) const { return weights(splat(logit))[0]; }

  void summarize(int chunk) const {
    const int first = chunk * kLogitChunk, end = end_of(chunk);
    F maxima = splat(-kInfinity), sums{};
    for (int i = first; i < end; i += kLanes)
      maxima = max(maxima, load_n(x + i, end - i, -kInfinity));
    const float largest = max_lanes(maxima);
    const float base = std::max(largest, -FLT_MAX);  // a grammar may have banned the whole chunk
    for (int i = first; scale && i < end; i += kLanes)
      sums += exp((load_n(x + i, end - i, -kInfinity) - base) * scale);
    chunks[chunk] = {largest, sum_lanes(sums)};
  }

  Softmax& combine() {
    for (int chunk = 0; chunk < num_chunks(); ++chunk)
      max_logit = std::max(max_logit, chunks[chunk].max);
    for (int chunk = 0; scale && chunk < num_chunks(); ++chunk) exp_sum += weight_of_chunk(chunk);
    return *this;
  }

  Softmax& compute() {
    for (int chunk = 0; chunk < num_chunks(); ++chunk) summarize(chunk);
    return combine();
  }

  int argmax() const {
    int chunk = 0;
    while (chunks[chunk].max != max_logit) ++chunk;
    return std::find(x + chunk * kLogitChunk, x + count, max_logit) - x;
  }

  // Walks the tokens in the order of their ids, until it has passed `point` of the total weight.
  int draw(double point) const {
    point *= exp_sum;
    int chunk = 0;
    while (chunk < num_chunks() - 1 && point >= weight_of_chunk(chunk))
      point -= weight_of_chunk(chunk++);
    int last = -1;  // rounding can leave the point just past the end
    for (int first = chunk * kLogitChunk; first < end_of(chunk); first += kLanes) {
      const F some = weights(load_n(x + first, end_of(chunk) - first, -kInfinity));
      for (int lane = 0; lane < kLanes; ++lane) {
        if (some[lane] > 0) last = first + lane;
        if ((point -= some[lane]) < 0) return last;
      }
    }
    return last < 0 ? argmax() : last;
  }

 private:
  double weight_of_chunk(int chunk) const {
    return double(chunks[chunk].exp_sum) * weight(chunks[chunk].max);
  }
};

}  // namespace
}  // namespace shardline
