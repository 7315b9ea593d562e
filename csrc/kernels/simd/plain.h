// No instruction set at all: loops over lanes, for any CPU.
#pragma once

#include <cmath>

#define JITQUANT_SET plain

namespace turbo::JITQUANT_SET {

constexpr int kLanes = 4;
constexpr int kTileRows = 2;
constexpr int kTileVectors = 4;
constexpr int kLevelShift = 0;
constexpr bool kSaturates = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

JITQUANT_INLINE Ints dot(Ints sums, Ints x, Ints w) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(16)));
  using Wrapping = uint32_t __attribute__((vector_size(16)));
  // One product fits in 16 bits, and most CPUs multiply those in vectors.
  const auto even = Wrapping(Shorts(Halves(x) & 0xFF) * (Shorts(Halves(w) << 8) >> 8));
  const auto odd = Wrapping(Shorts(Halves(x) >> 8) * (Shorts(w) >> 8));
  const Ints quads =
      (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) + (Ints(odd) >> 16);
  return Ints(Wrapping(sums) + Wrapping(quads));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) {
    c[lane] = std::fma(a[lane], b[lane], c[lane]);
  }
  return c;
}

JITQUANT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
JITQUANT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

template <int kDistance>
JITQUANT_INLINE Floats exchange(Floats x) {
  return Floats{x[0 ^ kDistance], x[1 ^ kDistance], x[2 ^ kDistance], x[3 ^ kDistance]};
}

JITQUANT_INLINE Ints widen(const uint8_t* source) { return Ints{source[0], source[1], source[2], source[3]}; }

inline void store_levels(uint8_t* target, Floats x) {
  // From 2^23 on a float has no fraction, so the sum is rounded, and its last byte is the level.
  const auto rounded = Ints(greater(x, Floats{}) + 0x1p23F);
  for (int lane = 0; lane < kLanes; ++lane) {
    target[lane] = static_cast<uint8_t>(rounded[lane]);
  }
}

template <class... Others>
JITQUANT_INLINE void store_levels(uint8_t* target, Floats first, Floats second, Others... others) {
  store_levels(target, first);
  store_levels(target + kLanes, second, others...);
}

inline void interleave(Bytes a, Bytes b, Bytes c, Bytes d, Bytes (&quads)[4]) {
  for (int index = 0; index < 4 * kLanes; ++index) {
    const uint8_t quad[] = {a[index], b[index], c[index], d[index]};
    std::memcpy(reinterpret_cast<uint8_t*>(quads) + sizeof quad * index, quad, sizeof quad);
  }
}

template <int kRows>
inline Ints stack(const uint8_t* const* rows, int64_t at) {
  Bytes quads{};
  for (int index = 0; index < kRows * kLanes; ++index) {
    quads[index % kLanes * 4 + index / kLanes] = rows[index / kLanes][at + index % kLanes];
  }
  return Ints(quads);
}

}  // namespace turbo::JITQUANT_SET
