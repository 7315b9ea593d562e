// AVX-512 with VNNI.
#pragma once

#include "simd/x86.h"

#ifndef JITQUANT_ISA
#define JITQUANT_ISA avx512_vnni
#endif
#define JITQUANT_HAS_MASKS

namespace turbo::JITQUANT_ISA {

constexpr int kLanes = 16;
constexpr int kMR = 6;
constexpr int kNTileVectors = 4;
constexpr int kDotInputOffset = 0;
constexpr bool kDotSaturates = false;
constexpr float kDot4Time = 1;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));

JITQUANT_INLINE Ints dot4(Ints acc, Ints x, Ints w) {
#ifdef JITQUANT_EMULATED
  return Ints(_mm512_dpbusd_epi32(__m512i(acc), __m512i(x), __m512i(w)));
#else
  // With the intrinsic, GCC copies each accumulator to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(x), "v"(w));
  return acc;
#endif
}

JITQUANT_INLINE Ints arrange_pairs(Ints w) { return w; }

JITQUANT_INLINE Ints dot2(Ints acc, Ints x, Ints w) {
#ifdef JITQUANT_EMULATED
  return Ints(_mm512_add_epi32(__m512i(acc), _mm512_madd_epi16(__m512i(x), __m512i(w))));
#else
  asm("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(x), "v"(w));
  return acc;
#endif
}

JITQUANT_INLINE Ints multiply_fixed(Ints x, Ints m) {
  return Ints(_mm512_mulhrs_epi16(__m512i(x), __m512i(m)));
}

JITQUANT_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
JITQUANT_INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
JITQUANT_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
JITQUANT_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

template <int kDistance>
JITQUANT_INLINE Floats swap_lanes(Floats x) {
  constexpr int kOrder = kDistance == 1 || kDistance == 4 ? 0xB1 : 0x4E;
  if constexpr (kDistance >= 4) {
    return _mm512_shuffle_f32x4(x, x, kOrder);
  } else {
    return _mm512_shuffle_ps(x, x, kOrder);
  }
}

// Transposes a vector as a 4x4 matrix of lanes. Pack and unpack instructions work within each 128-bit
// quarter, and this restores the order across quarters.
JITQUANT_INLINE __m512i transposed(__m512i x) {
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_permutexvar_epi32(__m512i(order), x);
}

#ifndef JITQUANT_EMULATED
#define JITQUANT_HAS_FLOAT16

JITQUANT_INLINE Floats widen_f16(const uint16_t* src) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(src)));
}

JITQUANT_INLINE void store_f16(uint16_t* dst, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(dst), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#endif

JITQUANT_INLINE Ints widen_u8(const uint8_t* src) {
  return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(src))));
}

JITQUANT_INLINE Ints widen_u8_to_pairs(const uint8_t* src) {
  return Ints(_mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(src))));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats x) {
  const __m512i ints = _mm512_max_epi32(_mm512_cvtps_epi32(x), _mm512_setzero_si512());
  _mm_storeu_si128(reinterpret_cast<__m128i*>(dst), _mm512_cvtepi32_epi8(ints));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats first, Floats second) {
  const __m512i shorts = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
  const __m512i bytes = transposed(_mm512_packus_epi16(shorts, shorts));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(dst), _mm512_castsi512_si256(bytes));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats first, Floats second, Floats third, Floats fourth) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(third), _mm512_cvtps_epi32(fourth));
  _mm512_storeu_si512(dst, transposed(_mm512_packus_epi16(low, high)));
}

JITQUANT_INLINE void interleave(Bytes a, Bytes b, Bytes c, Bytes d, Bytes (&k_groups)[4]) {
  const auto spread = [](Bytes x) { return transposed(__m512i(x)); };
  const __m512i ab_low = _mm512_unpacklo_epi8(spread(a), spread(b));
  const __m512i ab_high = _mm512_unpackhi_epi8(spread(a), spread(b));
  const __m512i cd_low = _mm512_unpacklo_epi8(spread(c), spread(d));
  const __m512i cd_high = _mm512_unpackhi_epi8(spread(c), spread(d));
  k_groups[0] = Bytes(_mm512_unpacklo_epi16(ab_low, cd_low));
  k_groups[1] = Bytes(_mm512_unpackhi_epi16(ab_low, cd_low));
  k_groups[2] = Bytes(_mm512_unpacklo_epi16(ab_high, cd_high));
  k_groups[3] = Bytes(_mm512_unpackhi_epi16(ab_high, cd_high));
}

template <int kRows>
JITQUANT_INLINE Ints load_interleaved(const uint8_t* const* rows, int64_t pos) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto order = __m512i(lanes * 0x01010101);
  // A broadcast load fills all four quarters at no extra cost, and a byte shuffle works within each.
  const auto row = [&](int index) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[index] + pos)));
  };
  __m512i k_groups = _mm512_shuffle_epi8(row(0), order);
  JITQUANT_UNROLL for (int index = 1; index < kRows; ++index) {
    k_groups = _mm512_mask_shuffle_epi8(k_groups, 0x1111111111111111U << index, row(index), order);
  }
  return Ints(k_groups);
}

// In these two functions, `count` is from 1 to 64.
JITQUANT_INLINE Bytes load_bytes(const void* src, int count) {
  return Bytes(_mm512_maskz_loadu_epi8(UINT64_MAX >> (64 - count), src));
}

JITQUANT_INLINE void store_bytes(void* dst, Bytes x, int count) {
  _mm512_mask_storeu_epi8(dst, UINT64_MAX >> (64 - count), __m512i(x));
}

}  // namespace turbo::JITQUANT_ISA
