// What the float and the quantized matrix products share: cutting the work, and storing results.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// How far ahead of a stream of weights to prefetch, in bytes.
constexpr int kPrefetchDistance = 2048;

// Calls body(first row, rows, panel) over the whole output, `step` panels at a time. Rows go in
// bands, so that their inputs stay in the second-level cache while the weights pass by.
template <class Body>
void for_panels(ThreadPool& pool, int rows, int band, int panels, int step, size_t panel_bytes,
                const Body& body) {
  const int each = round_up(ceil_div(32768, int(panel_bytes) * ceil_div(rows, 8)), step);
  const int tasks = ceil_div(panels, each);
  pool.run(tasks * ceil_div(rows, band), [&](int task) {
    const int row = task / tasks * band, first = task % tasks * each;
    for (int panel = first; panel < std::min(panels, first + each); panel += step)
      body(row, std::min(band, rows - row), panel);
  });
}

// Rows per band: even bands, in whole tiles, of at most `most` rows.
constexpr int band_rows(int rows, int most, int tile) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), tile);
}

INLINE void store_output(const Linear& op, size_t row, int column, F sum) {
  if (column >= op.weight.outputs) return;
  if (op.weight.bias) sum += load(op.weight.bias + column);
  store_some(op.out + row * op.out_stride + column, sum, op.weight.outputs - column);
}

}  // namespace
}  // namespace shardline
