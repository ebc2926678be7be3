// Intel's matrix instructions. There are eight tile registers, each of 16 rows of 64 bytes.
//
// These are in assembly because GCC's intrinsics do not tell the compiler what memory they read.
#pragma once

#include "isa.h"

namespace shardline {
namespace {

constexpr int kAmxRows = 16, kAmxDepth = 64;

// A tile in memory. It holds int8 activations [row, input], int8 weights [quad, output, 4] or int32
// sums [row, output].
struct Tile {
  I rows[kAmxRows];
};

#if defined(ISA_AVX512_EMULATED)

thread_local Tile tile_registers[8];
struct AmxScope {};
template <int To>
void tile_zero() {
  tile_registers[To] = {};
}
template <int To>
void tile_load(const Tile& from) {
  tile_registers[To] = from;
}
template <int To>
void tile_stream(const Tile& from) {
  tile_load<To>(from);
}
template <int From>
void tile_store(Tile& to) {
  to = tile_registers[From];
}
template <int Sums, int Inputs, int Weights, class Weight>
OUTLINE void tile_dot() {
  const auto* x = reinterpret_cast<const int8_t*>(tile_registers + Inputs);
  const auto* w = reinterpret_cast<const uint8_t*>(tile_registers + Weights);
  for (int r = 0; r < kAmxRows; ++r)
    for (int output = 0; output < kLanes; ++output)
      for (int k = 0; k < kAmxDepth; ++k)
        tile_registers[Sums].rows[r][output] +=
            x[r * kAmxDepth + k] * Weight(w[k / 4 * 64 + output * 4 + k % 4]);
}

#else

// The tile registers may be used while this lives. Other libraries in the process configure them
// too, and a thread that has released them is quicker to switch away from.
struct AmxScope {
  AmxScope() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kConfig;
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  ~AmxScope() { asm volatile("tilerelease"); }
};
template <int To>
INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}
template <int To>
INLINE void tile_load(const Tile& from) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(To), "r"(&from), "r"(sizeof(I)), "m"(from));
}
// For a tile that is read once, and should not push others out of the L1 cache.
template <int To>
INLINE void tile_stream(const Tile& from) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0"
               :
               : "i"(To), "r"(&from), "r"(sizeof(I)), "m"(from));
}
template <int From>
INLINE void tile_store(Tile& to) {
  asm volatile("tilestored %%tmm%c1, (%2,%3,1)" : "=m"(to) : "i"(From), "r"(&to), "r"(sizeof(I)));
}
// Sums += Inputs @ Weights, where Weight is int8_t or uint8_t.
template <int Sums, int Inputs, int Weights, class Weight>
INLINE void tile_dot() {
  if constexpr (Weight(-1) < 0)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
  else
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

#endif

}  // namespace
}  // namespace shardline
