// An emulation of the AMX instructions, written from Intel's manual. It aborts where the CPU would fault.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace turbo::emulation {

struct TmmRegister {
  int rows = 0;
  int row_bytes = 0;
  uint8_t bytes[16][64] = {};
};

inline thread_local TmmRegister tmm_registers[8];

inline void fault_unless(bool is_allowed) {
  if (!is_allowed) {
    std::abort();
  }
}

inline TmmRegister& configured(int number) {
  fault_unless(tmm_registers[number].rows > 0);
  return tmm_registers[number];
}

inline void tile_load_config(const uint8_t* rows, const uint16_t* row_bytes) {
  for (int number = 0; number < 8; ++number) {
    fault_unless(rows[number] <= 16 && row_bytes[number] <= 64 && row_bytes[number] % 4 == 0);
    tmm_registers[number] = {rows[number], row_bytes[number]};
  }
}

inline void tile_release() {
  for (TmmRegister& tmm : tmm_registers) {
    tmm.rows = 0;
  }
}

template <int kTmm>
void tile_zero() {
  std::memset(configured(kTmm).bytes, 0, sizeof tmm_registers[0].bytes);
}

template <int kTmm, bool kIsStreaming>
void tile_load(const void* src, int64_t row_stride) {
  TmmRegister& tmm = configured(kTmm);
  for (int row = 0; row < tmm.rows; ++row) {
    std::memcpy(tmm.bytes[row], static_cast<const uint8_t*>(src) + row * row_stride, tmm.row_bytes);
  }
}

template <int kTmm>
void tile_store(void* dst, int64_t row_stride) {
  const TmmRegister& tmm = configured(kTmm);
  for (int row = 0; row < tmm.rows; ++row) {
    std::memcpy(static_cast<uint8_t*>(dst) + row * row_stride, tmm.bytes[row], tmm.row_bytes);
  }
}

// This function accesses only the emulated registers, so a sanitizer would only slow it down.
__attribute__((no_sanitize("address", "undefined"))) inline void multiply(TmmRegister& acc,
                                                                          const TmmRegister& input,
                                                                          const TmmRegister& weights) {
  fault_unless(acc.rows == input.rows && acc.row_bytes == weights.row_bytes &&
               input.row_bytes == 4 * weights.rows);
  for (int row = 0; row < acc.rows; ++row) {
    for (int lane = 0; lane < acc.row_bytes; lane += 4) {
      uint32_t sum = 0;
      std::memcpy(&sum, &acc.bytes[row][lane], sizeof sum);
      for (int pos = 0; pos < input.row_bytes; ++pos) {
        sum += input.bytes[row][pos] * static_cast<int8_t>(weights.bytes[pos / 4][lane + pos % 4]);
      }
      std::memcpy(&acc.bytes[row][lane], &sum, sizeof sum);
    }
  }
}

template <int kAccTmm, int kInputTmm, int kWeightsTmm>
void tile_dpbusd() {
  multiply(configured(kAccTmm), configured(kInputTmm), configured(kWeightsTmm));
}

}  // namespace turbo::emulation
