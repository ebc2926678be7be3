// Runs a list of matmuls, which may differ in storage, on the thread pool. One job quantizes their
// inputs, and a second one multiplies. The list is a fused projection, or the experts of an MoE.
#pragma once

#include <span>

#include "matmul_choice.h"
#include "rowwise.h"

namespace shardline {
namespace {

// How one matmul is divided into tasks. Each NUMA node has an equal share of the panels, and so the
// same tasks. A task is a band of rows times a few panels. A band's inputs fit the L2 cache, and
// stay there while the weights stream past.
struct TaskSplit {
  MatmulKernel kernel;
  int panels, node_panels, streams, strip_panels, task_panels, band_rows, band_tasks;
  // Where this matmul's tasks end, counted over all matmuls: those that prepare a few rows, and
  // those of one node that multiply.
  int inputs_end, tasks_end;
  size_t prepared_offset;  // of its quantized input, in the shared scratch buffer
  bool prepares;           // false if it reads floats, or reuses the input of the matmul before it

  // Gives the number of one node's tasks.
  int divide(const Matmul& matmul, int threads, int nodes) {
    const int rows = matmul.rows;
    band_rows = round_up(ceil_div(rows, ceil_div(rows, kernel.max_rows)), kernel.tile_rows);
    panels = round_up(ceil_div(matmul.weight->outputs, kPanel), kernel.tile_panels);
    node_panels = round_up(ceil_div(panels, nodes), kernel.tile_panels);
    streams =
        rows > kernel.max_streamed_rows ? 1 : std::clamp(panels / (2 * threads), 1, kMaxStreams);
    strip_panels = ceil_div(node_panels, streams);
    // A task gets about 32 KiB of weights for 8 rows, so that claiming it costs little in
    // comparison.
    const size_t work = kernel.panel_bytes * streams * ceil_div(rows, 8);
    task_panels = round_up(ceil_div(32768, std::min<size_t>(work, 32768)), kernel.tile_panels);
    band_tasks = ceil_div(strip_panels, task_panels);
    return band_tasks * ceil_div(rows, band_rows);
  }

  void run(const Matmul& matmul, int node, int task) const {
    const int row = task / band_tasks * band_rows, start = node * node_panels;
    const int first = start + task % band_tasks * task_panels,
              end = std::min(panels, start + node_panels);
    kernel.run(matmul, {row,
                        std::min(band_rows, matmul.rows - row),
                        first,
                        std::min({first + task_panels, start + strip_panels, end}),
                        {strip_panels, end}});
  }
};

// Gives the matmul that a task belongs to, and the task's index within it.
INLINE std::pair<int, int> locate(const TaskSplit* splits, int count, int TaskSplit::* end,
                                  int task) {
  const TaskSplit* split = std::ranges::upper_bound(splits, splits + count, task, {}, end);
  return {int(split - splits), task - (split == splits ? 0 : split[-1].*end)};
}

bool same_rows(const Matmul& a, const Matmul& b) { return a.x == b.x && a.rows == b.rows; }

bool same_inputs(const Matmul& a, const Matmul& b) {
  return same_rows(a, b) && !a.weight->gather && !b.weight->gather &&
         a.weight->gain == b.weight->gain;
}

// An activation is computed in pieces of this many columns if there are fewer rows than threads.
constexpr int kActivationPiece = 1024;

// The prologue, if any, first computes x. The matmuls' rows must be consecutive in its output.
// `next` is the matrix that will probably be multiplied afterwards, or null.
void run_matmuls(ThreadPool& pool, std::span<Matmul> matmuls, const Prologue& prologue, bool amx,
                 const Matrix* next) {
  const int count = matmuls.size(), inputs = matmuls[0].weight->inputs;
  const int rows = (matmuls.back().x - matmuls[0].x) / inputs + matmuls.back().rows;
  // The rows of a tile share cache lines, so one thread prepares them unless others would idle.
  const int input_rows = rows >= kTileRows * pool.size() ? kTileRows : 1;
  TaskSplit* splits = static_cast<TaskSplit*>(scratch(Scratch::splits, count * sizeof(TaskSplit)));
  size_t bytes = 0, values = 0;
  int input_tasks = 0, node_tasks = 0;
  for (int i = 0; i < count; ++i) {
    const Matmul& matmul = matmuls[i];
    TaskSplit& split = splits[i];
    const MatmulKernel& kernel = split.kernel = kernel_for(*matmul.weight, matmul.rows, amx);
    const bool reused =
        i && kernel.prepare == splits[i - 1].kernel.prepare && same_inputs(matmul, matmuls[i - 1]);
    split.prepared_offset = reused ? splits[i - 1].prepared_offset : bytes;
    split.prepares = kernel.prepare && !reused;
    if (split.prepares)
      bytes += (round_up(matmul.rows, kernel.tile_rows) * kernel.row_bytes + 63) / 64 * 64;
    if (!i || !same_rows(matmul, matmuls[i - 1])) input_tasks += ceil_div(matmul.rows, input_rows);
    values += size_t(matmul.rows) * matmul.weight->depth *
              (split.prepares + (prologue.norm || prologue.activation));
    split.inputs_end = input_tasks;
    split.tasks_end = node_tasks += split.divide(matmul, pool.size(), pool.nodes());
  }
  char* prepared = static_cast<char*>(scratch(Scratch::shared, bytes + rows * sizeof(int)));
  for (int i = 0; i < count; ++i) matmuls[i].prepared = prepared + splits[i].prepared_offset;

  // A small input is not worth a job.
  const bool small = values < 8192;
  const int pieces =
      prologue.activation && !small && rows < pool.size() ? ceil_div(inputs, kActivationPiece) : 1;
  int* pieces_done = reinterpret_cast<int*>(prepared + bytes);
  if (pieces > 1) std::fill_n(pieces_done, rows, 0);
  // A row is quantized by the thread that finishes its prologue, so no barrier is needed between
  // the two.
  const auto prepare = [&](int task) {
    const auto [first, index] = locate(splits, count, &TaskSplit::inputs_end, task / pieces);
    const Matmul& matmul = matmuls[first];
    const size_t rows_before = (matmul.x - matmuls[0].x) / inputs;
    for (int row = index * input_rows; row < std::min(matmul.rows, (index + 1) * input_rows);
         ++row) {
      if (pieces > 1) {
        const int column = task % pieces * kActivationPiece;
        compute_columns(*prologue.activation, rows_before + row, column,
                        std::min(inputs, column + kActivationPiece));
        if (__atomic_add_fetch(pieces_done + rows_before + row, 1, __ATOMIC_ACQ_REL) < pieces)
          return;
      } else if (prologue.activation) {
        compute_columns(*prologue.activation, rows_before + row, 0, inputs);
      } else if (prologue.norm) {
        compute_row(*prologue.norm, rows_before + row);
      }
      for (int i = first; i < count && same_rows(matmuls[i], matmul); ++i)
        if (splits[i].prepares) splits[i].kernel.prepare(matmuls[i], row);
    }
  };
  if (small)
    for (int task = 0; values && task < input_tasks; ++task) prepare(task);
  else
    pool.run(input_tasks * pieces, prepare);

  if (next) {
    TaskSplit split{kernel_for(*next, rows, amx)};
    split.divide({.weight = next, .rows = rows}, pool.size(), pool.nodes());
    if (rows <= split.band_rows)
      pool.expect(next->data, split.strip_panels * split.kernel.panel_bytes, split.streams);
  }
  pool.run(node_tasks * pool.nodes(), [&](int task) {
    const auto [i, index] = locate(splits, count, &TaskSplit::tasks_end, task % node_tasks);
    splits[i].run(matmuls[i], task / node_tasks, index);
  });
}

// Collects matmuls to run together. It lives in scratch memory, so a thread can have only one at a
// time.
class MatmulList {
 public:
  explicit MatmulList(size_t capacity)
      : list_(static_cast<Matmul*>(scratch(Scratch::matmuls, capacity * sizeof(Matmul)))) {}

  // The matrices' outputs are concatenated in `out`, whose rows are `width` apart if that is given.
  void add(const FusedMatrix& matrices, const float* x, float* out, int rows, int width = 0) {
    if (!width)
      for (const Matrix& matrix : matrices) width += matrix.outputs;
    for (const Matrix& matrix : matrices) {
      list_[count_++] = {&matrix, x, out, width, rows, nullptr};
      out += matrix.outputs;
    }
  }
  void run(ThreadPool& pool, const Prologue& prologue, bool amx, const Matrix* next = nullptr) {
    run_matmuls(pool, {list_, count_}, prologue, amx, next);
  }

 private:
  Matmul* list_;
  size_t count_ = 0;
};

template <bool Amx>
void linear(ThreadPool& pool, const Linear& op, int rows) {
  MatmulList matmuls(op.weight.size());
  matmuls.add(op.weight, op.x, op.out, rows);
  matmuls.run(pool, op.prologue, Amx, op.next ? &*op.next : nullptr);
}

}  // namespace
}  // namespace shardline
