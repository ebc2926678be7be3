// Runs any number of matrix products, of any types, as one job for the thread pool.
#pragma once

#include <span>

#include "float_linear.h"
#include "fp8_linear.h"
#include "quantized_linear.h"
#include "rowwise.h"

namespace shardline {
namespace {

Method method_for(const Matrix& m) {
  switch (m.storage) {
    case Storage::f32:
      return float_method<float>(m);
    case Storage::f16:
      return float_method<Half>(m);
    case Storage::bf16:
      return float_method<BrainPair>(m);
    case Storage::bf16_blocks:
      return short_method<Storage::bf16_blocks>(m);
    case Storage::e4m3:
      return fp8_method(m);
    case Storage::u4:
      return quantized_method<Storage::u4>(m);
    case Storage::e2m1:
      return quantized_method<Storage::e2m1>(m);
    default:
      return quantized_method<Storage::u8>(m);
  }
}

// How one product is cut into tasks. Rows go in bands, so that their inputs stay in the
// second-level cache while the weights pass by.
struct Cut {
  Method method;
  int band, panels, each, across;  // rows in a band; panels in all, and in a task; tasks in a band
  int tiles_end, tasks_end;        // these count on from the product before
  size_t inputs_at;
  bool prepares;
};

// The product that a task belongs to, and the task's number within it.
INLINE std::pair<int, int> locate(const Cut* cuts, int count, int Cut::* end, int task) {
  const Cut* cut = std::ranges::upper_bound(cuts, cuts + count, task, {}, end);
  return {int(cut - cuts), task - (cut == cuts ? 0 : cut[-1].*end)};
}

bool same_rows(const Product& a, const Product& b) { return a.x == b.x && a.rows == b.rows; }

bool same_inputs(const Product& a, const Product& b) {
  return same_rows(a, b) && !a.weight->gather && !b.weight->gather;
}

// `source` writes the products' rows of x, which count on from one product to the next.
void multiply(ThreadPool& pool, std::span<Product> products, const Source& source) {
  const int count = products.size();
  Cut* cuts = static_cast<Cut*>(scratch(Scratch::cuts, count * sizeof(Cut)));
  size_t bytes = 0, values = 0;
  int tiles = 0, tasks = 0;
  for (int i = 0; i < count; ++i) {
    const Product& p = products[i];
    Cut& cut = cuts[i];
    const Method& method = cut.method = method_for(*p.weight);
    const bool reused =
        i && method.prepare == cuts[i - 1].method.prepare && same_inputs(p, products[i - 1]);
    cut.inputs_at = reused ? cuts[i - 1].inputs_at : bytes;
    cut.prepares = method.prepare && !reused;
    if (cut.prepares) bytes += round_up(p.rows, kTileRows) * method.row_bytes;
    if (!i || !same_rows(p, products[i - 1])) tiles += ceil_div(p.rows, kTileRows);
    values +=
        size_t(p.rows) * p.weight->depth * (cut.prepares + (source.norm || source.activation));
    cut.band = round_up(ceil_div(p.rows, ceil_div(p.rows, method.band)), method.tile);
    cut.panels = round_up(ceil_div(p.weight->outputs, kPanel), method.step);
    const size_t work = method.panel_bytes * ceil_div(p.rows, 8);
    cut.each = round_up(ceil_div(32768, std::min<size_t>(work, 32768)), method.step);
    cut.across = ceil_div(cut.panels, cut.each);
    tasks += cut.across * ceil_div(p.rows, cut.band);
    cut.tiles_end = tiles, cut.tasks_end = tasks;
  }
  char* inputs = static_cast<char*>(scratch(Scratch::shared, bytes));
  for (int i = 0; i < count; ++i) products[i].inputs = inputs + cuts[i].inputs_at;

  // A row is quantized as soon as it is written: it is still in the cache, and a barrier is saved.
  const auto prepare = [&](int tile) {
    const auto [first, own] = locate(cuts, count, &Cut::tiles_end, tile);
    const Product& p = products[first];
    const size_t before = (p.x - products[0].x) / p.weight->inputs;
    for (int row = own * kTileRows; row < std::min(p.rows, (own + 1) * kTileRows); ++row) {
      if (source.norm) write_row(*source.norm, before + row);
      if (source.activation) write_row(*source.activation, before + row);
      for (int i = first; i < count && same_rows(products[i], p); ++i)
        if (cuts[i].prepares) cuts[i].method.prepare(products[i], row);
    }
  };
  if (values < 8192)
    for (int tile = 0; values && tile < tiles; ++tile) prepare(tile);
  else
    pool.run(tiles, prepare);

  pool.run(tasks, [&](int task) {
    const auto [i, own] = locate(cuts, count, &Cut::tasks_end, task);
    const Cut& cut = cuts[i];
    const int row = own / cut.across * cut.band, first = own % cut.across * cut.each;
    const int rows = std::min(cut.band, products[i].rows - row);
    for (int panel = first; panel < std::min(cut.panels, first + cut.each);
         panel += cut.method.step)
      cut.method.run(products[i], row, rows, panel);
  });
}

// Lists products for multiply().
class Products {
 public:
  explicit Products(size_t most)
      : list_(static_cast<Product*>(scratch(Scratch::products, most * sizeof(Product)))) {}

  // The parts' outputs lie side by side.
  void add(const Parts& parts, const float* x, float* out, int rows) {
    int width = 0;
    for (const Matrix& part : parts) width += part.outputs;
    for (const Matrix& part : parts) {
      list_[count_++] = {&part, x, out, width, rows, nullptr};
      out += part.outputs;
    }
  }
  void run(ThreadPool& pool, const Source& source) { multiply(pool, {list_, count_}, source); }

 private:
  Product* list_;
  size_t count_ = 0;
};

void linear(ThreadPool& pool, const Linear& op, int rows) {
  Products products(op.weight.size());
  products.add(op.weight, op.x, op.out, rows);
  products.run(pool, op.source);
}

}  // namespace
}  // namespace shardline
