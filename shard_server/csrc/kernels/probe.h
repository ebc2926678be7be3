// Microbenchmarks for the roofline: the memory bandwidth, and the rate of multiply-adds on values
// that are already in registers.
#pragma once

#include "quantized_panel.h"
#if defined(ISA_AVX512)
#include "amx.h"
#endif

namespace shardline {
namespace {

// An optimization barrier: the compiler must have the value in a register here, and knows nothing
// about it afterwards.
template <class V>
INLINE void opaque(V& x) {
#if defined(ISA_AVX512_EMULATED) || !(defined(__x86_64__) || defined(__aarch64__))
  asm volatile("" : "+m"(x));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
}

// Does kProbeSize multiply-adds, `step_size` in each call of `step`. Independent chains hide the
// instruction's latency.
template <class V, class Step>
void multiply_adds(int step_size, const Step& step) {
  constexpr int kChains = kRegisters / 2 + 4;
  V sums[kChains] = {}, x{};
  for (size_t done = 0; done < kProbeSize; done += kChains * step_size) {
    UNROLL for (V& sum : sums) opaque(x), sum = step(sum, x);
  }
  UNROLL for (V& sum : sums) opaque(sum);
}

void multiply_tiles_in_registers() {
#if defined(ISA_AVX512)
  [[maybe_unused]] const AmxScope scope;
  for (size_t done = 0; done < kProbeSize; done += 4 * kAmxRows * kAmxDepth * kLanes) {
    tile_dot<0, 4, 6, int8_t>(), tile_dot<1, 4, 7, int8_t>();
    tile_dot<2, 5, 6, int8_t>(), tile_dot<3, 5, 7, int8_t>();
  }
#endif
}

void read_streams(const uint8_t* memory, int streams) {
  const size_t stream_bytes = kProbeSize / streams;
  I seen{};
  for (size_t at = 0; at < stream_bytes; at += 64)
    for (int stream = 0; stream < streams; ++stream)
      seen ^= read<I>(memory + stream * stream_bytes + at);
  opaque(seen);
}

void probe(ThreadPool& pool, const Probe& op, int tasks) {
  pool.run(tasks, [&](int task) {
    if (op.kind == Probe::read) return read_streams(op.memory + task * kProbeSize, op.streams);
    if (op.kind == Probe::tiles) return multiply_tiles_in_registers();
    if (op.kind == Probe::floats)
      return multiply_adds<F>(kLanes, [](F sum, F x) { return fmadd(x, x, sum); });
    const auto inputs = quad_of(reinterpret_cast<const int8_t*>(op.memory), 0);
    if (op.kind == Probe::shorts)
      return multiply_adds<I>(2 * kLanes, [&](I sum, I codes) {
        return dot<kHasInt16Dot ? Codes::int16 : Codes::wide>(sum, codes, inputs);
      });
    multiply_adds<I>(4 * kLanes, [&](I sum, I codes) { return dot_narrow(sum, codes, inputs); });
  });
}

}  // namespace
}  // namespace shardline
