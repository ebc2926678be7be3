// The SIMD layer: the vector width, the register count and the few primitives that differ between
// instruction sets. The other kernels are written once, over GCC's vector extensions and these.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(ISA_AVX512_EMULATED)
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define ISA_AVX512
#elif defined(ISA_AVX512) || defined(ISA_AVX2)
#include <immintrin.h>
#elif defined(ISA_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define OUTLINE __attribute__((noinline))
#if defined(ISA_AVX512_EMULATED)  // unrolled, SIMDe's intrinsics take minutes to compile
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace shardline {
namespace {

#if defined(ISA_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(ISA_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Vectors of kLanes values. F, I and U are float32, int32 and uint32, and fill a register.
using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using U8 = uint8_t __attribute__((vector_size(kLanes)));
// Two 16-bit values in each lane.
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedPairs = uint16_t __attribute__((vector_size(4 * kLanes)));

// Unaligned loads and stores of any type.
template <class V>
INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}
INLINE F splat(float x) { return x - F{}; }

// A quad is four consecutive int8 activations, which a dot product uses in every lane. NEON loads
// four quads at once and selects one in the instruction; the others broadcast one.
#if defined(ISA_NEON)
struct Quad {
  int8x16_t four_quads;
  int lane;
};
INLINE Quad quad_of(const int8_t* x, int quad) { return {vld1q_s8(x + quad / 4 * 16), quad % 4}; }
#else
INLINE I quad_of(const int8_t* x, int quad) { return I{} + read<int32_t>(x + 4 * quad); }
#endif

// Each instruction set defines the following.
//
// dot_narrow and dot_wide add four unsigned weight codes times four signed activations to each
// 32-bit lane, as VNNI's vpdpbusd does.
//   - dot_narrow takes codes of up to 6 bits. Without VNNI or NEON it accumulates in 16 bits, so
//   the
//     caller must limit the calls on one sum, and then convert it to int32 with widen_sum.
//   - dot_wide takes 8-bit codes, and subtracts kWideBias from each.
//
// dot_int16 adds two products of signed 16-bit values to each lane. Within every 16 bytes,
// join_bytes makes 16-bit values from the first or the second eight of `low` and `high`, and
// narrow_to_bytes is its inverse for values under 256. pairs_from_u8 widens bytes to 16 bits.
//
// look_up is a byte shuffle. It replaces each byte, which must be under 16, by that entry of a
// table that repeats every 16 bytes.
//
// The from_ functions load kLanes values and widen them. The to_ functions narrow and store them.
#if defined(ISA_AVX512)

constexpr int kWideBias = 0;
INLINE F fmadd(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE I dot_wide(I sum, I codes, I x) {
  return (I)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
}
INLINE I dot_narrow(I sum, I codes, I x) { return dot_wide(sum, codes, x); }
INLINE I dot_int16(I sum, I codes, I x) {
  return (I)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
}
INLINE I join_bytes(I low, I high, bool second) {
  return (I)(second ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                    : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
}
INLINE I narrow_to_bytes(I a, I b) { return (I)_mm512_packus_epi16((__m512i)a, (__m512i)b); }
INLINE I widen_sum(I sum) { return sum; }
INLINE F from_half(const void* p) { return (F)_mm512_cvtph_ps(read<__m256i>(p)); }
INLINE U16 i8_to_i16(const void* p) { return (U16)_mm256_cvtepi8_epi16(read<__m128i>(p)); }
INLINE I look_up(I table, I codes) {
  return (I)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}
#if defined(ISA_AVX512_EMULATED)  // SIMDe lacks these
INLINE Pairs pairs_from_u8(const void* p) {
  return (Pairs)_mm512_cvtepi8_epi16(read<__m256i>(p)) & 0xff;
}
INLINE I from_u16(const void* p) { return __builtin_convertvector(read<U16>(p), I); }
INLINE I from_u8(const void* p) { return __builtin_convertvector(read<U8>(p), I); }
INLINE void to_half(void* p, F x) {
  for (int i = 0; i < kLanes; ++i) write(static_cast<uint16_t*>(p) + i, _cvtss_sh(x[i], 0));
}
INLINE void to_u8(void* p, I x) { write(p, __builtin_convertvector(x, U8)); }
#else
INLINE I from_u16(const void* p) { return (I)_mm512_cvtepu16_epi32(read<__m256i>(p)); }
INLINE I from_u8(const void* p) { return (I)_mm512_cvtepu8_epi32(read<__m128i>(p)); }
INLINE void to_half(void* p, F x) { write(p, _mm512_cvtps_ph((__m512)x, 0)); }
INLINE Pairs pairs_from_u8(const void* p) { return (Pairs)_mm512_cvtepu8_epi16(read<__m256i>(p)); }
// GCC would convert the vector one lane at a time.
INLINE void to_u8(void* p, I x) { write(p, _mm512_cvtepi32_epi8((__m512i)x)); }
#endif

#elif defined(ISA_AVX2)

constexpr int kWideBias = 128;
INLINE F fmadd(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
// An optimization barrier. Without it the compiler reassociates a tile's integer sums, and then
// spills them.
INLINE I pinned(I x) {
  asm("" : "+x"(x));
  return x;
}
INLINE I widen_sum(I sum) { return (I)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
INLINE I dot_narrow(I sum, I codes, I x) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
  return pinned((I)_mm256_add_epi16((__m256i)sum, pairs));
}
// With 8-bit codes, maddubs would saturate its 16-bit sums. So this centers the codes on zero and
// moves their signs to x.
INLINE I dot_wide(I sum, I codes, I x) {
  const __m256i centered = (__m256i)codes ^ _mm256_set1_epi8(-128);
  const __m256i signed_x = _mm256_sign_epi8((__m256i)x, centered);
  return pinned(sum + widen_sum((I)_mm256_maddubs_epi16(_mm256_abs_epi8(centered), signed_x)));
}
INLINE I dot_int16(I sum, I codes, I x) {
  return pinned((I)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)codes, (__m256i)x)));
}
INLINE I join_bytes(I low, I high, bool second) {
  return (I)(second ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)
                    : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
}
INLINE Pairs pairs_from_u8(const void* p) { return (Pairs)_mm256_cvtepu8_epi16(read<__m128i>(p)); }
INLINE I narrow_to_bytes(I a, I b) { return (I)_mm256_packus_epi16((__m256i)a, (__m256i)b); }
INLINE F from_half(const void* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE I from_u16(const void* p) { return (I)_mm256_cvtepu16_epi32(read<__m128i>(p)); }
INLINE I from_u8(const void* p) {
  return (I)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p)));
}
INLINE U16 i8_to_i16(const void* p) {
  return (U16)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(p)));
}
INLINE I look_up(I table, I codes) {
  return (I)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}
INLINE void to_half(void* p, F x) { write(p, _mm256_cvtps_ph(x, 0)); }
INLINE void to_u8(void* p, I x) {
  const __m256i low_bytes = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  write(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes),
                              _mm256_extracti128_si256(low_bytes, 1))[0]);
}

#elif defined(ISA_NEON)

constexpr int kWideBias = 128;
INLINE F fmadd(F a, F b, F c) {
  return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE I widen_sum(I sum) { return sum; }
INLINE I dot_narrow(I sum, I codes, Quad x) {
  const int32x4_t s = (int32x4_t)sum;
  const int8x16_t w = (int8x16_t)codes;
  return (I)(x.lane == 0   ? vdotq_laneq_s32(s, w, x.four_quads, 0)
             : x.lane == 1 ? vdotq_laneq_s32(s, w, x.four_quads, 1)
             : x.lane == 2 ? vdotq_laneq_s32(s, w, x.four_quads, 2)
                           : vdotq_laneq_s32(s, w, x.four_quads, 3));
}
INLINE I dot_wide(I sum, I codes, Quad x) {
  return dot_narrow(sum, (I)((U)codes ^ 0x80808080u), x);
}
INLINE F from_half(const void* p) { return (F)vcvt_f32_f16(read<float16x4_t>(p)); }
INLINE I from_u16(const void* p) { return (I)vmovl_u16(read<uint16x4_t>(p)); }
INLINE uint8x8_t four_bytes(const void* p) { return (uint8x8_t)vdup_n_u32(read<uint32_t>(p)); }
INLINE I from_u8(const void* p) { return (I)vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(p)))); }
INLINE U16 i8_to_i16(const void* p) { return (U16)vget_low_s16(vmovl_s8((int8x8_t)four_bytes(p))); }
INLINE I look_up(I table, I codes) { return (I)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
INLINE void to_half(void* p, F x) { write(p, vcvt_f16_f32((float32x4_t)x)); }
INLINE void to_u8(void* p, I x) { write(p, look_up(x, I{} + 0x0c080400)[0]); }

#else

constexpr int kWideBias = 128;
INLINE F fmadd(F a, F b, F c) { return a * b + c; }
INLINE Pairs even_bytes(I x) { return (Pairs)((UnsignedPairs)x << 8) >> 8; }
INLINE I widen_sum(I sum) { return ((I)((U)sum << 16) >> 16) + (sum >> 16); }
INLINE I dot_narrow(I sum, I codes, I x) {
  const Pairs odd = ((Pairs)codes >> 8) * ((Pairs)x >> 8);
  return (I)((Pairs)sum + even_bytes(codes) * even_bytes(x) + odd);
}
INLINE I dot_wide(I sum, I codes, I x) {
  return sum + widen_sum(dot_narrow(I{}, (I)((U)codes ^ 0x80808080u), x));
}
INLINE I from_u16(const void* p) { return __builtin_convertvector(read<U16>(p), I); }
INLINE I from_u8(const void* p) { return __builtin_convertvector(read<U8>(p), I); }
INLINE void to_u8(void* p, I x) { write(p, __builtin_convertvector(x, U8)); }
INLINE U16 i8_to_i16(const void* p) {
  using Signed = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Signed>(p), U16);
}
INLINE I look_up(I table, I codes) {
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  Sixteen found;
  UNROLL for (int i = 0; i < 16; ++i) found[i] = ((Sixteen)table)[((Sixteen)codes)[i]];
  return (I)found;
}
INLINE F from_half(const void* p) {
  const I half = from_u16(p), size = half & 0x7fff;
  const I normal = (size << 13) + (size >= 0x7c00 ? I{} + (224 << 23) : I{} + (112 << 23));
  const I tiny = (I)(__builtin_convertvector(size, F) * 0x1p-24f);
  return (F)((size < 0x400 ? tiny : normal) | (I)((U)(half & 0x8000) << 16));
}
// Rounds to nearest even. x must be within float16's range, or NaN.
INLINE void to_half(void* p, F x) {
  const I size = (I)x & 0x7fffffff;
  const I normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const I tiny = (I)((F)size + 0.5f) - (126 << 23);
  const I half = size > 0x7f800000 ? I{} + 0x7e00 : size < (113 << 23) ? tiny : normal;
  write(p, __builtin_convertvector(half | ((I)x >> 16 & 0x8000), U16));
}

#endif

// dot_int16 is defined only where it is faster than float multiplies.
#if defined(ISA_AVX512) || defined(ISA_AVX2)
constexpr bool kHasInt16Dot = true;
#else
constexpr bool kHasInt16Dot = false;
I dot_int16(I sum, I codes, auto x);
[[noreturn]] INLINE I join_bytes(I, I, bool) { __builtin_trap(); }
[[noreturn]] INLINE Pairs pairs_from_u8(const void*) { __builtin_trap(); }
[[noreturn]] INLINE I narrow_to_bytes(I, I) { __builtin_trap(); }
#endif

// For whole sub-scales. add_scaled adds a narrow sum, which must fit 16 bits, times the operand
// that load_sub_scales makes from int8. Where dot_narrow keeps two 16-bit sums in a lane, one for
// the first two inputs of each quad and one for the others, each has a sub-scale of its own.
// sub_scales_of makes the operand from the int16 pair in each lane: from both if a lane has two
// sums, and otherwise from the first or the second.
INLINE I low_half(I x) { return (I)((U)x << 16) >> 16; }
#if defined(ISA_AVX512) || defined(ISA_AVX2)
INLINE I dot_pairs(I sum, I a, I b) { return dot_int16(sum, a, b); }
#else
INLINE I dot_pairs(I sum, I a, I b) {
  return sum + low_half(a) * low_half(b) + (a >> 16) * (b >> 16);
}
#endif
#if defined(ISA_AVX512)
constexpr int kSumsPerLane = 1;
INLINE I sub_scales_of(I pair, bool second) { return second ? (I)((U)pair >> 16) : pair & 0xffff; }
INLINE I load_sub_scales(const void* p) { return ((from_u8(p) ^ 128) - 128) & 0xffff; }
INLINE I add_scaled(I total, I sum, I operand) { return dot_int16(total, sum, operand); }
#elif defined(ISA_AVX2)
constexpr int kSumsPerLane = 2;
INLINE I sub_scales_of(I pair, bool) { return pair; }
INLINE I load_sub_scales(const void* p) { return (I)_mm256_cvtepi8_epi16(read<__m128i>(p)); }
INLINE I add_scaled(I total, I sum, I operand) { return dot_int16(total, sum, operand); }
#elif defined(ISA_NEON)
constexpr int kSumsPerLane = 1;
INLINE I sub_scales_of(I pair, bool second) { return second ? pair >> 16 : low_half(pair); }
INLINE I load_sub_scales(const void* p) { return (from_u8(p) ^ 128) - 128; }
INLINE I add_scaled(I total, I sum, I operand) { return total + sum * operand; }
#else
constexpr int kSumsPerLane = 2;
INLINE I sub_scales_of(I pair, bool) { return pair; }
INLINE I load_sub_scales(const void* p) {
  using Signed = int8_t __attribute__((vector_size(2 * kLanes)));
  return (I) __builtin_convertvector(read<Signed>(p), Pairs);
}
INLINE I add_scaled(I total, I sum, I operand) { return dot_pairs(total, sum, operand); }
#endif

// An activation block's scale, as a 15-bit integer. AVX2 widens a narrow sum with a madd anyway,
// and that instruction applies an integer scale for free.
struct IntegerScale {
  static constexpr float kMaxValue = 32767;
  float value;
#if defined(ISA_AVX2)
  int32_t packed_twice;
  explicit IntegerScale(float integer)
      : value(integer), packed_twice((_mm_cvtt_ss2si(_mm_set_ss(integer)) & 0x7fff) * 0x10001) {}
  INLINE F times_sum(I sum) const {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi32(packed_twice)));
  }
#else
  explicit IntegerScale(float integer) : value(integer) {}
  INLINE F times_sum(I sum) const { return __builtin_convertvector(widen_sum(sum), F) * value; }
#endif
};

}  // namespace
}  // namespace shardline
