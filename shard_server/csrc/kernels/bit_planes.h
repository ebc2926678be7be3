// Reads codes of 2 to 8 bits from a panel. ops/cpu/bit_planes.py describes the planes that hold
// them.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

// The bytes that `count` codes of each output take in a panel.
constexpr int plane_bytes(int count, int bits) { return count * kPanel * bits / 8; }

// For each output of vector v, four consecutive codes of the run of Count at `run`, a byte each.
template <int Bits, int Count = 32, int LowestBit = 0>
INLINE I unpack_quad(const uint8_t* run, int quad, int v) {
  constexpr int kWidth = std::bit_floor(unsigned(Bits)), kQuadsPerWord = 8 / kWidth;
  constexpr uint32_t kMask = 0x01010101u * ((1 << kWidth) - 1) << LowestBit;
  const U word = read<U>(run + (quad / kQuadsPerWord * 2 + v) * sizeof(I));
  const int shift = quad % kQuadsPerWord * kWidth - LowestBit;
  I codes = (I)((shift < 0 ? word << -shift : word >> shift) & kMask);
  if constexpr (Bits > kWidth)
    codes |= unpack_quad<Bits - kWidth, Count, LowestBit + kWidth>(run + plane_bytes(Count, kWidth),
                                                                   quad, v);
  return codes;
}

}  // namespace
}  // namespace shardline
