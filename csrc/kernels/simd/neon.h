// NEON with dot products, which multiply only bytes of one sign.
#pragma once

#include <arm_neon.h>

#define JITQUANT_SET neon_dot

namespace turbo::JITQUANT_SET {

constexpr int kLanes = 4;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
constexpr int kLevelShift = 128;
constexpr bool kSaturates = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

JITQUANT_INLINE Ints dot(Ints sums, Ints x, Ints w) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(x), int8x16_t(w)));
}

JITQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
JITQUANT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
JITQUANT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

template <int kDistance>
JITQUANT_INLINE Floats exchange(Floats x) {
  return kDistance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
}

JITQUANT_INLINE Ints widen(const uint8_t* source) {
  uint32_t quad = 0;
  std::memcpy(&quad, source, sizeof quad);
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(quad)))));
}

JITQUANT_INLINE uint8x8_t narrow(Floats first, Floats second) {
  return vqmovun_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(first)), vcvtnq_s32_f32(second)));
}

JITQUANT_INLINE void store_levels(uint8_t* target, Floats x) {
  const uint8x8_t bytes = narrow(x, x);
  std::memcpy(target, &bytes, kLanes);
}

JITQUANT_INLINE void store_levels(uint8_t* target, Floats first, Floats second) {
  vst1_u8(target, narrow(first, second));
}

JITQUANT_INLINE void store_levels(uint8_t* target, Floats first, Floats second, Floats third, Floats fourth) {
  vst1q_u8(target, vcombine_u8(narrow(first, second), narrow(third, fourth)));
}

JITQUANT_INLINE void interleave(Bytes a, Bytes b, Bytes c, Bytes d, Bytes (&quads)[4]) {
  const auto ab_low = uint16x8_t(vzip1q_u8(a, b));
  const auto ab_high = uint16x8_t(vzip2q_u8(a, b));
  const auto cd_low = uint16x8_t(vzip1q_u8(c, d));
  const auto cd_high = uint16x8_t(vzip2q_u8(c, d));
  quads[0] = Bytes(vzip1q_u16(ab_low, cd_low));
  quads[1] = Bytes(vzip2q_u16(ab_low, cd_low));
  quads[2] = Bytes(vzip1q_u16(ab_high, cd_high));
  quads[3] = Bytes(vzip2q_u16(ab_high, cd_high));
}

template <int kRows>
JITQUANT_INLINE Ints stack(const uint8_t* const* rows, int64_t at) {
  Ints by_row{};
  JITQUANT_UNROLL for (int index = 0; index < kRows; ++index) {
    int32_t levels = 0;
    std::memcpy(&levels, rows[index] + at, sizeof levels);
    by_row[index] = levels;
  }
  const Bytes order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Ints(vqtbl1q_u8(uint8x16_t(by_row), order));
}

}  // namespace turbo::JITQUANT_SET
