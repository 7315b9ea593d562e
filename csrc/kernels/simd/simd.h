// Includes the header of one ISA, and defines the helpers that can be written once for all ISAs.
//
// Each ISA's header names its namespace in JITQUANT_ISA, and defines these primitives:
//   kLanes                   the number of floats in a vector
//   kMR, kNTileVectors       the rows and vectors of the largest tile of accumulators that fits in registers
//   kDotInputOffset          what callers subtract from each input of `dot4`, by flipping its top bit
//   kDotSaturates            whether `dot4` adds two adjacent products in 16 bits, which can saturate
//   kDot4Time                about how long `dot4` takes, where `dot2` takes 1
//   Floats, Ints, Bytes      vector types of one size, which have the compiler's operators
//   dot4(acc, x, w)          `acc` plus the dot product of the four bytes in each lane; `w` is signed
//   dot2(acc, x, w)          `acc` plus the dot product of the two int16 in each lane; every lane of `x` is
//   the
//                            same, and `w` comes from `arrange_pairs`
//   arrange_pairs(w)         a vector of two int16 in each lane, in the order that `dot2` reads fastest
//   multiply_fixed(x, m)     `x * m / 2^15` for each int16, with ties rounded up; `m` is not negative
//   square_root(x)           the square roots, correctly rounded
//   fmadd(a, b, c)           a * b + c, rounded once
//   minimum, maximum         of two float vectors; they give the second operand if either is NaN
//   swap_lanes<d>(x)         `x` with each lane i replaced by lane i ^ d
//   widen_u8(p)              kLanes bytes, zero-extended to 32 bits
//   widen_u8_to_pairs(p)     twice as many bytes, zero-extended to 16 bits
//   store_u8(p, x...)        stores 1, 2 or kNTileVectors float vectors as bytes; no value may exceed 255,
//                            ties round to even, and negative values and NaN become 0
//   interleave(a, b, c, d)   four vectors in which each K group has one byte of each operand
//   load_interleaved<n>      kLanes bytes from each of n rows, as the first n bytes of each K group
//   widen_f16, store_f16     kLanes float16, if JITQUANT_HAS_FLOAT16 is defined; ties round to even, and no
//                            value that is stored may overflow
//   load_bytes, store_bytes  masked access to a vector's first bytes, if JITQUANT_HAS_MASKS is defined
#pragma once

#include <cstdint>
#include <cstring>

#define JITQUANT_INLINE inline
#define JITQUANT_LIKELY(condition) (__builtin_expect(static_cast<long>(condition), 1) != 0)
// A kernel is never inlined into its callers, and everything that it calls is inlined into it.
#define JITQUANT_KERNEL inline __attribute__((noinline, flatten))
#define JITQUANT_UNROLL _Pragma("GCC unroll 16")

#if defined(JITQUANT_ISA_AMX)
#include "simd/amx.h"
#elif defined(JITQUANT_ISA_AVX512_VNNI)
#include "simd/avx512.h"
#elif defined(JITQUANT_ISA_AVX2) || defined(JITQUANT_ISA_AVX_VNNI)
#include "simd/avx2.h"
#elif defined(JITQUANT_ISA_NEON_DOT)
#include "simd/neon.h"
#else
#include "simd/plain.h"
#endif

namespace turbo::JITQUANT_ISA {

constexpr int kVectorBytes = sizeof(Bytes);
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

template <class Vector>
JITQUANT_INLINE Vector load(const void* src) {
  Vector x;
  std::memcpy(&x, src, sizeof x);
  return x;
}

template <class Vector>
JITQUANT_INLINE void store(void* dst, Vector x) {
  std::memcpy(dst, &x, sizeof x);
}

#ifdef JITQUANT_HAS_MASKS
constexpr bool kHasMasks = true;
#else
constexpr bool kHasMasks = false;

// A call to memcpy would cost more than the few bytes that it moves.
JITQUANT_INLINE void copy_small(uint8_t* dst, const uint8_t* src, int count) {
  JITQUANT_UNROLL for (int piece = kVectorBytes; piece > 0; piece /= 2) {
    if ((count & piece) != 0) {
      std::memcpy(dst, src, piece);
      dst += piece;
      src += piece;
    }
  }
}

JITQUANT_INLINE Bytes load_bytes(const void* src, int count) {
  uint8_t bytes[kVectorBytes] = {};
  copy_small(bytes, static_cast<const uint8_t*>(src), count);
  return load<Bytes>(bytes);
}

JITQUANT_INLINE void store_bytes(void* dst, Bytes x, int count) {
  uint8_t bytes[kVectorBytes];
  store(bytes, x);
  copy_small(static_cast<uint8_t*>(dst), bytes, count);
}
#endif

// Subtracting zero changes no float, not even -0, so the compiler leaves only the broadcast.
JITQUANT_INLINE Floats splat(float value) { return value - Floats{}; }
JITQUANT_INLINE Ints splat_k_group(const void* src) { return Ints{} + load<int32_t>(src); }
JITQUANT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
JITQUANT_INLINE Floats absolute(Floats x) { return Floats(Ints(x) & INT32_MAX); }

#ifndef JITQUANT_HAS_FLOAT16
using Float16s = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

JITQUANT_INLINE Floats widen_f16(const uint16_t* src) {
  const Words bits = __builtin_convertvector(load<Float16s>(src), Words);
  const Words magnitude = bits & 0x7FFF;
  const Words normal =
      (magnitude << 13) + (magnitude >= 0x7C00 ? Words{} + (224 << 23) : Words{} + (112 << 23));
  return Floats((magnitude < 0x400 ? Words(to_floats(Ints(magnitude)) * 0x1p-24F) : normal) | (bits & 0x8000)
                                                                                                  << 16);
}

JITQUANT_INLINE void store_f16(uint16_t* dst, Floats x) {
  const auto magnitude = Words(absolute(x));
  // Adding a half rounds to a multiple of the smallest subnormal, which is then in the low bits.
  const Words subnormal = Words(absolute(x) + .5F) - Words(splat(.5F));
  const Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Words bits = (magnitude < 113 << 23 ? subnormal : normal) | (Words(x) >> 16 & 0x8000);
  store(dst, __builtin_convertvector(bits, Float16s));
}
#endif

// This propagates NaN.
JITQUANT_INLINE Floats clamp(Floats x, float low, float high) {
  return minimum(splat(high), maximum(splat(low), x));
}

// These functions access only `count` elements, from 1 to kLanes. A load sets the other lanes to zero.
JITQUANT_INLINE Floats load_floats(const float* src, int count) {
  return count == kLanes ? load<Floats>(src) : Floats(load_bytes(src, 4 * count));
}

JITQUANT_INLINE void store_floats(float* dst, Floats x, int count) {
  if (count == kLanes) {
    store(dst, x);
  } else {
    store_bytes(dst, Bytes(x), 4 * count);
  }
}

JITQUANT_INLINE Floats load_floats(const uint16_t* src, int count) {
  if (count == kLanes) {
    return widen_f16(src);
  }
  uint16_t padded[2 * kLanes];
  store(padded, load_bytes(src, 2 * count));
  return widen_f16(padded);
}

JITQUANT_INLINE void store_floats(uint16_t* dst, Floats x, int count) {
  if (count == kLanes) {
    return store_f16(dst, x);
  }
  uint16_t padded[2 * kLanes] = {};
  store_f16(padded, x);
  store_bytes(dst, load<Bytes>(padded), 2 * count);
}

JITQUANT_INLINE Ints load_u8(const uint8_t* src, int count) {
  if (count == kLanes) {
    return widen_u8(src);
  }
  const Bytes bytes = load_bytes(src, count);
  return widen_u8(reinterpret_cast<const uint8_t*>(&bytes));
}

JITQUANT_INLINE void store_u8_partial(uint8_t* dst, Floats x, int count) {
  if (count == kLanes) {
    store_u8(dst, x);
  } else {
    Bytes bytes{};
    store_u8(reinterpret_cast<uint8_t*>(&bytes), x);
    store_bytes(dst, bytes, count);
  }
}

// Calls `visit(index, count)` for each vector of a row. `count` is the constant kLanes in all calls but the
// last, so the compiler drops the code for partial vectors there.
template <class Visit>
JITQUANT_INLINE void for_each_vector(int64_t length, Visit visit) {
  int64_t index = 0;
  for (; index + kLanes <= length; index += kLanes) {
    visit(index, kLanes);
  }
  if (index < length) {
    visit(index, static_cast<int>(length - index));
  }
}

// Reduces the lanes of `x` with `combine`, and returns the result in every lane.
template <int kDistance = 1, class Combine>
JITQUANT_INLINE Floats reduce(Floats x, Combine combine) {
  if constexpr (kDistance < kLanes) {
    return reduce<2 * kDistance>(combine(x, swap_lanes<kDistance>(x)), combine);
  } else {
    return x;
  }
}

}  // namespace turbo::JITQUANT_ISA
