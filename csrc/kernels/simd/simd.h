// Picks the header of one instruction set, and builds on it what needs no instruction of its own.
//
// Each header names its namespace in JITQUANT_SET, and has:
//   kLanes                   how many floats a vector holds
//   kTileRows, kTileVectors  the most sums that fit in the registers
//   kLevelShift              what `dot` takes off each level, given that the caller flips those bits
//   kSaturates               whether `dot` adds two neighbouring products in 16 bits
//   Floats, Ints, Bytes      vectors of one size, with the compiler's operators
//   dot(sums, x, w)          sums, plus the four products of the bytes in each lane; `w` is signed
//   multiply_add(a, b, c)    a * b + c, rounded once
//   lesser, greater          of each pair of floats; the second, if either is NaN
//   exchange<d>(x)           the floats that are d lanes apart, swapped
//   widen(p)                 kLanes bytes as integers
//   store_levels(p, x...)    1, 2 or kTileVectors vectors, at most 255, as bytes: ties to even, NaN as 0
//   interleave(a, b, c, d)   four vectors in which each quad has a byte of each operand
//   stack<n>(rows, at)       kLanes bytes from each of n rows, as the first n bytes of each quad
//   load_bytes, store_bytes  the first few bytes of a vector; only if it defines JITQUANT_HAS_MASKS
#pragma once

#include <cstdint>
#include <cstring>

#define JITQUANT_INLINE inline
#define JITQUANT_USUALLY(condition) (__builtin_expect(static_cast<long>(condition), 1) != 0)
// A function that stays apart from its callers, with all that it calls inlined.
#define JITQUANT_KERNEL inline __attribute__((noinline, flatten))
#define JITQUANT_UNROLL _Pragma("GCC unroll 16")

#if defined(JITQUANT_SET_AMX)
#include "simd/amx.h"
#elif defined(JITQUANT_SET_AVX512_VNNI)
#include "simd/avx512.h"
#elif defined(JITQUANT_SET_AVX2) || defined(JITQUANT_SET_AVX_VNNI)
#include "simd/avx2.h"
#elif defined(JITQUANT_SET_NEON_DOT)
#include "simd/neon.h"
#else
#include "simd/plain.h"
#endif

namespace turbo::JITQUANT_SET {

constexpr int kVectorBytes = sizeof(Bytes);
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

template <class Vector>
JITQUANT_INLINE Vector load(const void* source) {
  Vector x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <class Vector>
JITQUANT_INLINE void store(void* target, Vector x) {
  std::memcpy(target, &x, sizeof x);
}

#ifdef JITQUANT_HAS_MASKS
constexpr bool kHasMasks = true;
#else
constexpr bool kHasMasks = false;

// A call to memcpy would cost more than the few bytes that it moves.
JITQUANT_INLINE void copy_few(uint8_t* target, const uint8_t* source, int count) {
  JITQUANT_UNROLL for (int piece = kVectorBytes; piece > 0; piece /= 2) {
    if ((count & piece) != 0) {
      std::memcpy(target, source, piece);
      target += piece;
      source += piece;
    }
  }
}

JITQUANT_INLINE Bytes load_bytes(const void* source, int count) {
  uint8_t bytes[kVectorBytes] = {};
  copy_few(bytes, static_cast<const uint8_t*>(source), count);
  return load<Bytes>(bytes);
}

JITQUANT_INLINE void store_bytes(void* target, Bytes x, int count) {
  uint8_t bytes[kVectorBytes];
  store(bytes, x);
  copy_few(static_cast<uint8_t*>(target), bytes, count);
}
#endif

// Subtracting zero changes no float, not even -0, so the compiler leaves only the broadcast.
JITQUANT_INLINE Floats splat(float value) { return value - Floats{}; }
JITQUANT_INLINE Ints splat_quad(const void* source) { return Ints{} + load<int32_t>(source); }
JITQUANT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
JITQUANT_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & INT32_MAX); }

// NaN stays NaN.
JITQUANT_INLINE Floats clamp(Floats x, float low, float high) {
  return lesser(splat(high), greater(splat(low), x));
}

// These four touch only `count` elements, from 1 to kLanes. The other lanes read as zero.
JITQUANT_INLINE Floats load_floats(const float* source, int count) {
  return count == kLanes ? load<Floats>(source) : Floats(load_bytes(source, 4 * count));
}

JITQUANT_INLINE void store_floats(float* target, Floats x, int count) {
  if (count == kLanes) {
    store(target, x);
  } else {
    store_bytes(target, Bytes(x), 4 * count);
  }
}

JITQUANT_INLINE Ints load_levels(const uint8_t* source, int count) {
  if (count == kLanes) {
    return widen(source);
  }
  const Bytes bytes = load_bytes(source, count);
  return widen(reinterpret_cast<const uint8_t*>(&bytes));
}

JITQUANT_INLINE void store_some_levels(uint8_t* target, Floats x, int count) {
  if (count == kLanes) {
    store_levels(target, x);
  } else {
    Bytes bytes{};
    store_levels(reinterpret_cast<uint8_t*>(&bytes), x);
    store_bytes(target, bytes, count);
  }
}

// Calls `visit(index, count)` for each vector of a row. All but the last have a constant count.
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

// Every lane of the result is all lanes of `x`, joined.
template <int kDistance = 1, class Join>
JITQUANT_INLINE Floats reduce(Floats x, Join join) {
  if constexpr (kDistance < kLanes) {
    return reduce<2 * kDistance>(join(x, exchange<kDistance>(x)), join);
  } else {
    return x;
  }
}

}  // namespace turbo::JITQUANT_SET
