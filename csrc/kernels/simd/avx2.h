// AVX2 with FMA. AVX-VNNI differs only in its dot product.
#pragma once

#include "simd/x86.h"

#ifdef JITQUANT_ISA_AVX_VNNI
#define JITQUANT_ISA avx_vnni
#else
#define JITQUANT_ISA avx2
#endif

namespace turbo::JITQUANT_ISA {

constexpr int kLanes = 8;
constexpr int kNTileVectors = 2;
constexpr int kDotInputOffset = 0;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Bytes = uint8_t __attribute__((vector_size(32)));

#ifdef JITQUANT_ISA_AVX_VNNI
constexpr int kMR = 6;
constexpr bool kDotSaturates = false;
constexpr float kDot4Time = 1;

JITQUANT_INLINE Ints dot4(Ints acc, Ints x, Ints w) {
#ifdef JITQUANT_EMULATED
  return Ints(_mm256_dpbusd_epi32(__m256i(acc), __m256i(x), __m256i(w)));
#else
  // With the intrinsic, GCC copies each accumulator to another register and back.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(x), "x"(w));
  return acc;
#endif
}
#else
constexpr int kMR = 5;
constexpr bool kDotSaturates = true;
constexpr float kDot4Time = 1.75;

JITQUANT_INLINE Ints dot4(Ints acc, Ints x, Ints w) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(x), __m256i(w));
  const __m256i dots = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#ifdef JITQUANT_EMULATED
  return Ints(_mm256_add_epi32(__m256i(acc), dots));
#else
  // With the intrinsic, GCC delays the additions until it runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(acc) : "x"(dots));
  return acc;
#endif
}

// The rest of this section is for compute/gemm_partial_sums.h.
#define JITQUANT_HAS_PARTIAL_SUMS

using Halves = uint16_t __attribute__((vector_size(32)));

// This makes the compiler compute a value at this point. It would otherwise reorder a chain of additions, and
// run out of registers.
template <class Vector>
JITQUANT_INLINE Vector in_register(Vector x) {
  asm("" : "+x"(x));
  return x;
}

// Returns the sum of each two adjacent products of an unsigned byte of `x` and a signed byte of `w`.
JITQUANT_INLINE Halves multiply_pairs(Ints x, Ints w) {
  return Halves(_mm256_maddubs_epi16(__m256i(x), __m256i(w)));
}

// Adds the two signed halves of each lane to `acc`.
JITQUANT_INLINE Ints add_widened(Ints acc, Halves sums) {
  asm("vpaddd %1, %0, %0" : "+x"(acc) : "x"(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))));
  return acc;
}

JITQUANT_INLINE Halves add_saturating(Halves a, Halves b) {
  return Halves(_mm256_adds_epu16(__m256i(a), __m256i(b)));
}

JITQUANT_INLINE Ints absolute_bytes(Ints x) { return Ints(_mm256_abs_epi8(__m256i(x))); }

JITQUANT_INLINE uint16_t largest_lane(Halves x) {
  const auto inverted = __m256i(~x);
  const __m128i least =
      _mm_min_epu16(_mm256_castsi256_si128(inverted), _mm256_extracti128_si256(inverted, 1));
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(least));
}
#endif

JITQUANT_INLINE Ints arrange_pairs(Ints w) { return w; }

JITQUANT_INLINE Ints dot2(Ints acc, Ints x, Ints w) {
#ifdef JITQUANT_EMULATED
  acc = Ints(_mm256_add_epi32(__m256i(acc), _mm256_madd_epi16(__m256i(x), __m256i(w))));
#elif defined(JITQUANT_ISA_AVX_VNNI)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(acc) : "x"(x), "x"(w));
#else
  asm("vpaddd %1, %0, %0" : "+x"(acc) : "x"(_mm256_madd_epi16(__m256i(x), __m256i(w))));
#endif
  return acc;
}

JITQUANT_INLINE Ints multiply_fixed(Ints x, Ints m) {
  return Ints(_mm256_mulhrs_epi16(__m256i(x), __m256i(m)));
}

JITQUANT_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
JITQUANT_INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
JITQUANT_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
JITQUANT_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

template <int kDistance>
JITQUANT_INLINE Floats swap_lanes(Floats x) {
  if constexpr (kDistance == 4) {
    return _mm256_permute2f128_ps(x, x, 1);
  } else {
    return _mm256_shuffle_ps(x, x, kDistance == 1 ? 0xB1 : 0x4E);
  }
}

#ifndef JITQUANT_EMULATED
#define JITQUANT_HAS_FLOAT16

JITQUANT_INLINE Floats widen_f16(const uint16_t* src) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(src)));
}

JITQUANT_INLINE void store_f16(uint16_t* dst, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(dst), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#endif

JITQUANT_INLINE Ints widen_u8(const uint8_t* src) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(src))));
}

JITQUANT_INLINE Ints widen_u8_to_pairs(const uint8_t* src) {
  return Ints(_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(src))));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats x) {
  const __m256i ints = _mm256_cvtps_epi32(x);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(dst), _mm_packus_epi16(shorts, shorts));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats first, Floats second) {
  const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(dst), _mm_shuffle_epi32(bytes, 0xD8));
}

JITQUANT_INLINE void interleave(Bytes a, Bytes b, Bytes c, Bytes d, Bytes (&k_groups)[4]) {
  const __m256i ab_low = _mm256_unpacklo_epi8(__m256i(a), __m256i(b));
  const __m256i ab_high = _mm256_unpackhi_epi8(__m256i(a), __m256i(b));
  const __m256i cd_low = _mm256_unpacklo_epi8(__m256i(c), __m256i(d));
  const __m256i cd_high = _mm256_unpackhi_epi8(__m256i(c), __m256i(d));
  const __m256i first = _mm256_unpacklo_epi16(ab_low, cd_low);
  const __m256i second = _mm256_unpackhi_epi16(ab_low, cd_low);
  const __m256i third = _mm256_unpacklo_epi16(ab_high, cd_high);
  const __m256i fourth = _mm256_unpackhi_epi16(ab_high, cd_high);
  // Unpack instructions work within each 128-bit half, so the halves must be reordered.
  k_groups[0] = Bytes(_mm256_permute2x128_si256(first, second, 0x20));
  k_groups[1] = Bytes(_mm256_permute2x128_si256(third, fourth, 0x20));
  k_groups[2] = Bytes(_mm256_permute2x128_si256(first, second, 0x31));
  k_groups[3] = Bytes(_mm256_permute2x128_si256(third, fourth, 0x31));
}

template <int kRows>
JITQUANT_INLINE Ints load_interleaved(const uint8_t* const* rows, int64_t pos) {
  const auto row = [&](int index) {
    int64_t quantized = 0;
    std::memcpy(&quantized, rows[index < kRows ? index : index - 1] + pos, sizeof quantized);
    return _mm256_set1_epi64x(quantized);
  };
  // A byte shuffle works within each 128-bit half, so both halves get all the bytes of two rows.
  const auto pair = [&](int first, Ints order) {
    return Ints(_mm256_shuffle_epi8(_mm256_blend_epi32(row(first), row(first + 1), 0xCC), __m256i(order)));
  };
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7};
  // A shuffle index of 0x80 gives zero.
  const Ints low = pair(0, (lanes * 0x0101 + 0x0800) | ~0x7F7FFFFF);
  if constexpr (kRows <= 2) {
    return low;
  } else {
    return low | pair(2, (lanes * 0x01010000 + 0x08000000) | 0x8080);
  }
}

}  // namespace turbo::JITQUANT_ISA
