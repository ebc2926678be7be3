// The short convolution of LFM2, Mamba2 and the gated delta net. It is causal and depthwise, so
// each channel depends only on its last kernel_size inputs.
//
// A task takes a range of channels through all rows in order. No two tasks touch the same float of
// a state, so a sequence can overwrite the state that it started from without a barrier.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// The channels that go through the rows together. Their weights and inputs fit the L1 cache.
constexpr int kConvChannels = 512;

// Computes channels [first, first + count) of every row. Taps is 0 for any kernel size.
template <int Taps, bool Gated>
void short_conv_channels(const ShortConv op, int rows, int first, int count) {
  const size_t channels = op.channels;
  const int taps = Taps ? Taps : op.kernel_size, padded = round_up(count, kLanes);
  // Each tap's weights and then the bias, followed by a ring of the latest inputs.
  using Channels = float[kConvChannels];
  auto* weights = static_cast<Channels*>(scratch(Scratch::task, 2 * taps * sizeof(Channels)));
  Channels* ring = weights + taps + 1;
  for (int i = 0; i < padded; i += kLanes) {
    for (int tap = 0; tap < taps; ++tap)
      store(weights[tap] + i, load_n(op.weight + tap * channels + first + i, count - i));
    store(weights[taps] + i, op.bias ? load_n(op.bias + first + i, count - i) : F{});
  }
  // The inputs of the tokens before the current row, oldest first.
  int oldest = 0;
  const auto window = [&](int tap) {
    return ring[oldest + tap < taps - 1 ? oldest + tap : oldest + tap - (taps - 1)];
  };
  const auto state = [&](int block, int tap) {
    return op.states + (size_t(block) * (taps - 1) + tap) * channels + first;
  };
  for (int row = 0; row < rows; ++row) {
    const int source = op.state_in[row], next = std::min(row + 1, rows - 1);
    for (int tap = 0; tap < taps - 1 && (source != kContinueState || !row); ++tap)
      for (int i = 0; i < padded; i += kLanes) {
        store(window(tap) + i, source >= 0 ? load_n(state(source, tap) + i, count - i) : F{});
        if (op.state_in[next] >= 0) __builtin_prefetch(state(op.state_in[next], tap) + i);
      }

    const float *b = op.x + size_t(row) * op.stride + first, *c = b + channels, *u = c + channels;
    float* out = op.out + row * channels + first;
    for (int i = 0; i < padded; i += kLanes) {
      // Rows are too far apart for the processor to foresee.
      __builtin_prefetch(b + 2 * op.stride + i), __builtin_prefetch(out + 2 * channels + i);
      const int left = count - i;
      const F input = Gated ? load_n(b + i, left) * load_n(u + i, left) : load_n(b + i, left);
      F sum = fmadd(input, load(weights[taps - 1] + i), load(weights[taps] + i));
      for (int tap = taps - 2; tap >= 0; --tap)
        sum = fmadd(load(window(tap) + i), load(weights[tap] + i), sum);
      store(window(0) + i, input);
      store_n(out + i, Gated ? load_n(c + i, left) * sum : times_sigmoid(sum, sum), left);
    }
    oldest = oldest + 2 < taps ? oldest + 1 : 0;

    if (const int block = op.state_out[row]; block >= 0)
      for (int tap = 0; tap < taps - 1; ++tap) std::copy_n(window(tap), count, state(block, tap));
  }
}

void short_conv(ThreadPool& pool, const ShortConv& op, int rows) {
  // Make two tasks for each thread, unless they would be too small to be worth handing over. A
  // multiple of 16 channels is a whole number of cache lines.
  const int wanted = std::max(ceil_div(op.channels, 2 * pool.size()), ceil_div(2048, rows));
  const int task_channels = std::min(kConvChannels, round_up(wanted, 16));
  const auto compute = op.gated              ? short_conv_channels<0, true>
                       : op.kernel_size == 4 ? short_conv_channels<4, false>
                                             : short_conv_channels<0, false>;
  pool.run(ceil_div(op.channels, task_channels), [&](int task) {
    const int first = task * task_channels;
    compute(op, rows, first, std::min(task_channels, op.channels - first));
  });
}

}  // namespace
}  // namespace shardline
