// The short convolution of LFM2, Mamba2 and the gated delta net. It is causal and depthwise, so
// each channel depends only on its last kernel_size inputs.
//
// A task takes a range of channels through all rows in order. No two tasks touch the same float of
// a state, so a sequence can overwrite the state that it started from without a barrier.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// Computes channels [first, first + count) of every row.
void short_conv_channels(const ShortConv op, int rows, int first, int count) {
  const size_t channels = op.channels, padded = round_up(count, kLanes);
  const int state_rows = op.kernel_size - 1;
  // [state_rows, padded]: the inputs of the tokens before the current row, oldest first.
  float* window = static_cast<float*>(scratch(Scratch::task, state_rows * padded * sizeof(float)));
  const auto state = [&](int block, int tap) {
    return op.states + (size_t(block) * state_rows + tap) * channels + first;
  };
  for (int row = 0; row < rows; ++row) {
    if (const int block = op.state_in[row]; block >= 0) {
      for (int tap = 0; tap < state_rows; ++tap)
        for (int i = 0; i < count; i += kLanes)
          store(window + tap * padded + i, load_n(state(block, tap) + i, count - i));
    } else if (block == kZeroState || row == 0) {
      std::fill_n(window, state_rows * padded, 0.f);
    }

    // A state that the next row starts from is in main memory.
    if (row + 1 < rows && op.state_in[row + 1] >= 0)
      for (int tap = 0; tap < state_rows; ++tap)
        for (int i = 0; i < count; i += 16)
          __builtin_prefetch(state(op.state_in[row + 1], tap) + i, 0, 2);

    const float *b = op.x + size_t(row) * op.stride + first, *c = b + channels, *u = c + channels;
    for (int i = 0; i < count; i += kLanes) {
      const int left = count - i;
      const float* weight = op.weight + first + i;
      F sum = op.bias ? load_n(op.bias + first + i, left) : F{};
      // From the newest tap to the oldest, moving each input one place back in the window.
      F input = load_n(b + i, left);
      if (op.gated) input *= load_n(u + i, left);
      for (int tap = state_rows; tap > 0; --tap) {
        sum = fmadd(input, load_n(weight + tap * channels, left), sum);
        float* place = window + (tap - 1) * padded + i;
        const F older = load(place);
        store(place, input);
        input = older;
      }
      sum = fmadd(input, load_n(weight, left), sum);
      store_n(op.out + row * channels + first + i,
              op.gated ? load_n(c + i, left) * sum : times_sigmoid(sum, sum), left);
    }

    if (const int block = op.state_out[row]; block >= 0)
      for (int tap = 0; tap < state_rows; ++tap)
        std::copy_n(window + tap * padded, count, state(block, tap));
  }
}

void short_conv(ThreadPool& pool, const ShortConv& op, int rows) {
  // Make two tasks for each thread, unless they would be too small to be worth handing over. A
  // multiple of 16 channels is a whole number of cache lines.
  const int task_channels =
      round_up(std::max(ceil_div(op.channels, 2 * pool.size()), ceil_div(2048, rows)), 16);
  pool.run(ceil_div(op.channels, task_channels), [&](int task) {
    const int first = task * task_channels;
    short_conv_channels(op, rows, first, std::min(task_channels, op.channels - first));
  });
}

}  // namespace
}  // namespace shardline
