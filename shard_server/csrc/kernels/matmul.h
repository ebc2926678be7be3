// Runs a list of matmuls, which may differ in storage, on the thread pool. One job quantizes their
// inputs, and a second one multiplies. The list is a fused projection, or the experts of an MoE.
#pragma once

#include <span>

#include "matmul_choice.h"
#include "rowwise.h"

namespace shardline {
namespace {

// How one matmul is divided into tasks. A task is a band of rows times a few panels. A band's
// inputs fit the L2 cache, and stay there while the weights stream past.
struct TaskSplit {
  MatmulKernel kernel;
  int band_rows, task_panels, band_tasks;
  Streams streams;
  // Where this matmul's tasks end, counted over all matmuls: those that prepare a tile of rows,
  // and those that multiply.
  int tiles_end, tasks_end;
  size_t prepared_offset;  // of its quantized input, in the shared scratch buffer
  bool prepares;           // false if it reads floats, or reuses the input of the matmul before it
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

// The prologue, if any, first computes x. The matmuls' rows must be consecutive in its output.
void run_matmuls(ThreadPool& pool, std::span<Matmul> matmuls, const Prologue& prologue, bool amx) {
  const int count = matmuls.size();
  TaskSplit* splits = static_cast<TaskSplit*>(scratch(Scratch::splits, count * sizeof(TaskSplit)));
  size_t bytes = 0, values = 0;
  int tiles = 0, tasks = 0;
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
    if (!i || !same_rows(matmul, matmuls[i - 1])) tiles += ceil_div(matmul.rows, kTileRows);
    values += size_t(matmul.rows) * matmul.weight->depth *
              (split.prepares + (prologue.norm || prologue.activation));
    split.band_rows =
        round_up(ceil_div(matmul.rows, ceil_div(matmul.rows, kernel.max_rows)), kernel.tile_rows);
    const int panels = round_up(ceil_div(matmul.weight->outputs, kPanel), kernel.tile_panels);
    const int streams = matmul.rows > kernel.max_streamed_rows
                            ? 1
                            : std::clamp(panels / (2 * pool.size()), 1, kMaxStreams);
    split.streams = {streams, ceil_div(panels, streams)};
    // A task gets about 32 KiB of weights for 8 rows, so that claiming it costs little in
    // comparison.
    const size_t work = kernel.panel_bytes * streams * ceil_div(matmul.rows, 8);
    split.task_panels =
        round_up(ceil_div(32768, std::min<size_t>(work, 32768)), kernel.tile_panels);
    split.band_tasks = ceil_div(split.streams.gap, split.task_panels);
    tasks += split.band_tasks * ceil_div(matmul.rows, split.band_rows);
    split.tiles_end = tiles, split.tasks_end = tasks;
  }
  char* prepared = static_cast<char*>(scratch(Scratch::shared, bytes));
  for (int i = 0; i < count; ++i) matmuls[i].prepared = prepared + splits[i].prepared_offset;

  // A row is quantized right after the prologue writes it. It is then still in the cache, and no
  // barrier is needed between the two.
  const auto prepare = [&](int tile) {
    const auto [first, index] = locate(splits, count, &TaskSplit::tiles_end, tile);
    const Matmul& matmul = matmuls[first];
    const size_t rows_before = (matmul.x - matmuls[0].x) / matmul.weight->inputs;
    for (int row = index * kTileRows; row < std::min(matmul.rows, (index + 1) * kTileRows); ++row) {
      if (prologue.norm) compute_row(*prologue.norm, rows_before + row);
      if (prologue.activation) compute_row(*prologue.activation, rows_before + row);
      for (int i = first; i < count && same_rows(matmuls[i], matmul); ++i)
        if (splits[i].prepares) splits[i].kernel.prepare(matmuls[i], row);
    }
  };
  // A small input is not worth a job.
  if (values < 8192)
    for (int tile = 0; values && tile < tiles; ++tile) prepare(tile);
  else
    pool.run(tiles, prepare);

  pool.run(tasks, [&](int task) {
    const auto [i, index] = locate(splits, count, &TaskSplit::tasks_end, task);
    const TaskSplit& split = splits[i];
    const int row = index / split.band_tasks * split.band_rows,
              first = index % split.band_tasks * split.task_panels;
    const int rows = std::min(split.band_rows, matmuls[i].rows - row);
    const int end = std::min(split.streams.gap, first + split.task_panels);
    split.kernel.run(matmuls[i], {row, rows, first, end, split.streams});
  });
}

// Collects matmuls to run together. It lives in scratch memory, so a thread can have only one at a
// time.
class MatmulList {
 public:
  explicit MatmulList(size_t capacity)
      : list_(static_cast<Matmul*>(scratch(Scratch::matmuls, capacity * sizeof(Matmul)))) {}

  // The matrices' outputs are concatenated in `out`.
  void add(const FusedMatrix& matrices, const float* x, float* out, int rows) {
    int width = 0;
    for (const Matrix& matrix : matrices) width += matrix.outputs;
    for (const Matrix& matrix : matrices) {
      list_[count_++] = {&matrix, x, out, width, rows, nullptr};
      out += matrix.outputs;
    }
  }
  void run(ThreadPool& pool, const Prologue& prologue, bool amx) {
    run_matmuls(pool, {list_, count_}, prologue, amx);
  }

 private:
  Matmul* list_;
  size_t count_ = 0;
};

template <bool Amx>
void linear(ThreadPool& pool, const Linear& op, int rows) {
  MatmulList matmuls(op.weight.size());
  matmuls.add(op.weight, op.x, op.out, rows);
  matmuls.run(pool, op.prologue, Amx);
}

}  // namespace
}  // namespace shardline
