// The x86 intrinsics, through SIMDe. Those that its version 0.7 lacks are written out from Intel's manual.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <array>
#include <cstdint>
#include <cstring>

namespace turbo::emulation {

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Converts each lane as C++ does: by zero extension or by truncation.
template <class To, class ToLane, class FromLane, class From>
To convert(From from) {
  constexpr int kCount = sizeof(From) / sizeof(FromLane);
  const auto given = bit_cast<std::array<FromLane, kCount>>(from);
  std::array<ToLane, kCount> lanes{};
  for (int lane = 0; lane < kCount; ++lane) {
    lanes[lane] = static_cast<ToLane>(given[lane]);
  }
  return bit_cast<To>(lanes);
}

inline simde__m512i round_to_ints(simde__m512 x) {
  struct FloatHalves {
    simde__m256 low, high;
  };
  struct IntHalves {
    simde__m256i low, high;
  };
  const auto [low, high] = bit_cast<FloatHalves>(x);
  return bit_cast<simde__m512i>(IntHalves{simde_mm256_cvtps_epi32(low), simde_mm256_cvtps_epi32(high)});
}

// The lower two quarters are chosen from `a`, and the upper two from `b`.
inline simde__m512 shuffle_quarters(simde__m512 a, simde__m512 b, int order) {
  using Quarters = std::array<std::array<float, 4>, 4>;
  const auto first = bit_cast<Quarters>(a);
  const auto second = bit_cast<Quarters>(b);
  return bit_cast<simde__m512>(
      Quarters{first[order & 3], first[order >> 2 & 3], second[order >> 4 & 3], second[order >> 6 & 3]});
}

// Bytes that the mask leaves out are not touched, so a sanitizer sees just what the CPU would.
inline void copy_masked(void* dst, uint64_t mask, const void* src) {
  for (int index = 0; index < 64; ++index) {
    if ((mask >> index & 1) != 0) {
      static_cast<uint8_t*>(dst)[index] = static_cast<const uint8_t*>(src)[index];
    }
  }
}

inline simde__m512i load_masked(uint64_t mask, const void* src) {
  simde__m512i x = simde_mm512_setzero_si512();
  copy_masked(&x, mask, src);
  return x;
}

inline void store_masked(void* dst, uint64_t mask, simde__m512i x) { copy_masked(dst, mask, &x); }

}  // namespace turbo::emulation

#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtps_epi32
#undef _mm512_madd_epi16
#undef _mm512_mask_storeu_epi8
#undef _mm512_maskz_loadu_epi8
#undef _mm512_shuffle_f32x4
#define _mm512_cvtepi32_epi8 turbo::emulation::convert<simde__m128i, uint8_t, uint32_t>
#define _mm512_cvtepu8_epi16 turbo::emulation::convert<simde__m512i, uint16_t, uint8_t>
#define _mm512_cvtepu8_epi32 turbo::emulation::convert<simde__m512i, uint32_t, uint8_t>
#define _mm512_cvtps_epi32 turbo::emulation::round_to_ints
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_mask_storeu_epi8 turbo::emulation::store_masked
#define _mm512_maskz_loadu_epi8 turbo::emulation::load_masked
#define _mm512_shuffle_f32x4 turbo::emulation::shuffle_quarters
