// The portable fallback, which uses no intrinsics and runs on any CPU.
#pragma once

#include <cmath>

#define JITQUANT_ISA plain

namespace turbo::JITQUANT_ISA {

constexpr int kLanes = 4;
constexpr int kMR = 2;
constexpr int kNTileVectors = 4;
constexpr int kDotInputOffset = 0;
constexpr bool kDotSaturates = false;
constexpr float kDot4Time = 1;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

JITQUANT_INLINE Ints dot4(Ints acc, Ints x, Ints w) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(16)));
  using Wrapping = uint32_t __attribute__((vector_size(16)));
  // One product fits in 16 bits, and most CPUs multiply those in vectors.
  const auto even = Wrapping(Shorts(Halves(x) & 0xFF) * (Shorts(Halves(w) << 8) >> 8));
  const auto odd = Wrapping(Shorts(Halves(x) >> 8) * (Shorts(w) >> 8));
  const Ints dots =
      (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) + (Ints(odd) >> 16);
  return Ints(Wrapping(acc) + Wrapping(dots));
}

JITQUANT_INLINE Ints arrange_pairs(Ints w) { return w; }

JITQUANT_INLINE Ints dot2(Ints acc, Ints x, Ints w) {
  using Wrapping = uint32_t __attribute__((vector_size(16)));
  const Ints low = (Ints(Wrapping(x) << 16) >> 16) * (Ints(Wrapping(w) << 16) >> 16);
  return Ints(Wrapping(acc) + Wrapping(low) + Wrapping((x >> 16) * (w >> 16)));
}

JITQUANT_INLINE Ints multiply_fixed(Ints x, Ints m) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Wide = int32_t __attribute__((vector_size(32)));
  const Wide products = __builtin_convertvector(Shorts(x), Wide) * __builtin_convertvector(Shorts(m), Wide);
  return Ints(__builtin_convertvector((products + (1 << 14)) >> 15, Shorts));
}

inline Floats square_root(Floats x) {
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}

inline Floats fmadd(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) {
    c[lane] = std::fma(a[lane], b[lane], c[lane]);
  }
  return c;
}

JITQUANT_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
JITQUANT_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <int kDistance>
JITQUANT_INLINE Floats swap_lanes(Floats x) {
  return Floats{x[0 ^ kDistance], x[1 ^ kDistance], x[2 ^ kDistance], x[3 ^ kDistance]};
}

JITQUANT_INLINE Ints widen_u8(const uint8_t* src) { return Ints{src[0], src[1], src[2], src[3]}; }

JITQUANT_INLINE Ints widen_u8_to_pairs(const uint8_t* src) {
  return Ints{src[0], src[2], src[4], src[6]} | Ints{src[1], src[3], src[5], src[7]} << 16;
}

inline void store_u8(uint8_t* dst, Floats x) {
  // A float of 2^23 or more has no fraction, so this addition rounds, and its low byte is the integer.
  const auto rounded = Ints(maximum(x, Floats{}) + 0x1p23F);
  for (int lane = 0; lane < kLanes; ++lane) {
    dst[lane] = static_cast<uint8_t>(rounded[lane]);
  }
}

template <class... Others>
JITQUANT_INLINE void store_u8(uint8_t* dst, Floats first, Floats second, Others... others) {
  store_u8(dst, first);
  store_u8(dst + kLanes, second, others...);
}

inline void interleave(Bytes a, Bytes b, Bytes c, Bytes d, Bytes (&k_groups)[4]) {
  for (int index = 0; index < 4 * kLanes; ++index) {
    const uint8_t k_group[] = {a[index], b[index], c[index], d[index]};
    std::memcpy(reinterpret_cast<uint8_t*>(k_groups) + sizeof k_group * index, k_group, sizeof k_group);
  }
}

template <int kRows>
inline Ints load_interleaved(const uint8_t* const* rows, int64_t pos) {
  Bytes k_groups{};
  for (int index = 0; index < kRows * kLanes; ++index) {
    k_groups[index % kLanes * 4 + index / kLanes] = rows[index / kLanes][pos + index % kLanes];
  }
  return Ints(k_groups);
}

}  // namespace turbo::JITQUANT_ISA
