// A mixture of experts. Rows are sorted by expert, so that each expert's weights are read once.
#pragma once

#include "products.h"
#include "rowwise.h"

namespace shardline {
namespace {

// Of two experts with one score, the first is chosen. A NaN chooses some, and spoils its own row.
void route(const Experts& op, size_t row) {
  const int count = op.up.size();
  float* scores = op.logits + row * count;
  F peaks = splat(-kInfinity), masses{};
  for (int e = 0; e < count; e += kLanes)
    peaks = max(peaks, load_some(scores + e, count - e, -kInfinity));
  const float peak = max_lanes(peaks);
  for (int e = 0; e < count; e += kLanes) {
    const F logits = load_some(scores + e, count - e, -kInfinity);
    const F own = op.sigmoid ? 1.f / (1.f + exp(-logits)) : exp(logits - peak);
    store_some(scores + e, own, count - e);
    masses += own;
  }
  int32_t* ids = op.ids + row * op.chosen;
  float *weights = op.weights + row * op.chosen, sum = 0;
  for (int j = 0; j < op.chosen; ++j) {
    int best = -1;
    float highest = 0;
    for (int e = 0; e < count; ++e) {
      const float rank = scores[e] + (op.preference ? op.preference[e] : 0);
      if ((best < 0 || rank > highest) && std::find(ids, ids + j, e) == ids + j)
        best = e, highest = rank;
    }
    ids[j] = best;
    sum += weights[j] = scores[best];
  }
  const float whole = op.normalized ? sum : op.sigmoid ? 1 : sum_lanes(masses);
  for (int j = 0; j < op.chosen; ++j) weights[j] /= whole;
}

void experts(ThreadPool& pool, const Experts& op, int rows) {
  const int count = op.up.size(), picks = rows * op.chosen;
  const size_t hidden = op.hidden, width = op.width;
  for_rows(pool, rows, count * op.chosen, [&](size_t row) { route(op, row); });

  // A counting sort, after which `ids` holds each pick's place.
  int* ends = static_cast<int*>(scratch(Scratch::order, (count + 1) * sizeof(int)));
  std::fill_n(ends, count + 1, 0);
  for (int pick = 0; pick < picks; ++pick) ++ends[op.ids[pick] + 1];
  for (int e = 0; e < count; ++e) ends[e + 1] += ends[e];
  for (int pick = 0; pick < picks; ++pick) op.ids[pick] = ends[op.ids[pick]]++;
  for_rows(pool, picks, hidden / 4 + 1, [&](size_t pick) {
    std::copy_n(op.x + pick / op.chosen * hidden, hidden, op.sorted + op.ids[pick] * hidden);
  });

  const auto grouped = [&](const std::vector<Parts>& weights, const float* x, size_t inputs,
                           float* out, size_t outputs, const Source& source) {
    Products products(2 * count);  // gate and up may be of two types
    for (int e = 0, start = 0; e < count; start = ends[e++])
      if (ends[e] > start)
        products.add(weights[e], x + start * inputs, out + start * outputs, ends[e] - start);
    products.run(pool, source);
  };
  grouped(op.up, op.sorted, hidden, op.raised, 2 * width, {});
  const Activate activation{op.raised, op.active, op.width, op.activation, true, nullptr};
  grouped(op.down, op.active, width, op.sorted, hidden, {{}, activation});

  for_rows(pool, rows, op.chosen * hidden / 2 + 1, [&](size_t row) {
    for (int i = 0; i < op.hidden; i += kLanes) {
      F sum{};
      for (size_t pick = row * op.chosen; pick < (row + 1) * op.chosen; ++pick)
        sum = fmadd(load_some(op.sorted + op.ids[pick] * hidden + i, op.hidden - i),
                    splat(op.weights[pick]), sum);
      store_some(op.out + row * hidden + i, sum, op.hidden - i);
    }
  });
}

}  // namespace
}  // namespace shardline
