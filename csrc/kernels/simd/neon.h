// NEON with the dot-product extension. Its instruction needs both operands to be signed, so callers subtract
// 128 from the inputs.
#pragma once

#include <arm_neon.h>

#define JITQUANT_ISA neon_dot

namespace turbo::JITQUANT_ISA {

constexpr int kLanes = 4;
constexpr int kMR = 6;
constexpr int kNTileVectors = 4;
constexpr int kDotInputOffset = 128;
constexpr bool kDotSaturates = false;
constexpr float kDot4Time = 0.5;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

JITQUANT_INLINE Ints dot4(Ints acc, Ints x, Ints w) {
  return Ints(vdotq_s32(int32x4_t(acc), int8x16_t(x), int8x16_t(w)));
}

// The first number of each pair goes to the low half of the vector, and the second to the high half.
JITQUANT_INLINE Ints arrange_pairs(Ints w) {
  return Ints(vcombine_s16(vmovn_s32(int32x4_t(w)), vshrn_n_s32(int32x4_t(w), 16)));
}

JITQUANT_INLINE Ints dot2(Ints acc, Ints x, Ints w) {
  const int32x4_t first = vmlal_laneq_s16(int32x4_t(acc), vget_low_s16(int16x8_t(w)), int16x8_t(x), 0);
  return Ints(vmlal_high_laneq_s16(first, int16x8_t(w), int16x8_t(x), 1));
}

JITQUANT_INLINE Ints multiply_fixed(Ints x, Ints m) {
  return Ints(vqrdmulhq_s16(int16x8_t(x), int16x8_t(m)));
}

JITQUANT_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
JITQUANT_INLINE Floats fmadd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
JITQUANT_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
JITQUANT_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <int kDistance>
JITQUANT_INLINE Floats swap_lanes(Floats x) {
  return kDistance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
}

#define JITQUANT_HAS_FLOAT16

JITQUANT_INLINE Floats widen_f16(const uint16_t* src) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(src)));
}
JITQUANT_INLINE void store_f16(uint16_t* dst, Floats x) {
  vst1_u16(dst, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

JITQUANT_INLINE Ints widen_u8(const uint8_t* src) {
  uint32_t bytes = 0;
  std::memcpy(&bytes, src, sizeof bytes);
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes)))));
}

JITQUANT_INLINE Ints widen_u8_to_pairs(const uint8_t* src) { return Ints(vmovl_u8(vld1_u8(src))); }

JITQUANT_INLINE uint8x8_t narrow(Floats first, Floats second) {
  return vqmovun_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(first)), vcvtnq_s32_f32(second)));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats x) {
  const uint8x8_t bytes = narrow(x, x);
  std::memcpy(dst, &bytes, kLanes);
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats first, Floats second) {
  vst1_u8(dst, narrow(first, second));
}

JITQUANT_INLINE void store_u8(uint8_t* dst, Floats first, Floats second, Floats third, Floats fourth) {
  vst1q_u8(dst, vcombine_u8(narrow(first, second), narrow(third, fourth)));
}

JITQUANT_INLINE void interleave(Bytes a, Bytes b, Bytes c, Bytes d, Bytes (&k_groups)[4]) {
  const auto ab_low = uint16x8_t(vzip1q_u8(a, b));
  const auto ab_high = uint16x8_t(vzip2q_u8(a, b));
  const auto cd_low = uint16x8_t(vzip1q_u8(c, d));
  const auto cd_high = uint16x8_t(vzip2q_u8(c, d));
  k_groups[0] = Bytes(vzip1q_u16(ab_low, cd_low));
  k_groups[1] = Bytes(vzip2q_u16(ab_low, cd_low));
  k_groups[2] = Bytes(vzip1q_u16(ab_high, cd_high));
  k_groups[3] = Bytes(vzip2q_u16(ab_high, cd_high));
}

template <int kRows>
JITQUANT_INLINE Ints load_interleaved(const uint8_t* const* rows, int64_t pos) {
  Ints by_row{};
  JITQUANT_UNROLL for (int index = 0; index < kRows; ++index) {
    int32_t quantized = 0;
    std::memcpy(&quantized, rows[index] + pos, sizeof quantized);
    by_row[index] = quantized;
  }
  const Bytes order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Ints(vqtbl1q_u8(uint8x16_t(by_row), order));
}

}  // namespace turbo::JITQUANT_ISA
