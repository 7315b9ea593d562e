// AVX-512 with Intel AMX, which has eight tile (TMM) registers that each hold a matrix.
#pragma once

#define JITQUANT_ISA amx
#define JITQUANT_HAS_AMX

#include "simd/avx512.h"

#ifdef JITQUANT_EMULATED
#include "tests/amx_emulation.h"
#endif

namespace turbo::amx {

constexpr int kTmmRegisters = 8;
// A TMM register has at most this many rows of 64 bytes.
constexpr int kTmmRows = 16;

// The operand of `ldtilecfg`, which sets the shape of each TMM register.
struct TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[2 * kTmmRegisters] = {};
  uint8_t rows[2 * kTmmRegisters] = {};
};

#ifdef JITQUANT_EMULATED
inline void tile_load_config(const TileConfig& config) {
  emulation::tile_load_config(config.rows, config.row_bytes);
}
using emulation::tile_dpbusd;
using emulation::tile_load;
using emulation::tile_release;
using emulation::tile_store;
using emulation::tile_zero;
#else
// These use assembly because GCC's intrinsics do not accept a template constant as a register number, and do
// not declare that they access memory.
JITQUANT_INLINE void tile_load_config(const TileConfig& config) {
  asm volatile("ldtilecfg %0" : : "m"(config));
}
JITQUANT_INLINE void tile_release() { asm volatile("tilerelease"); }

template <int kTmm>
JITQUANT_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTmm));
}

// A streaming load does not evict other data from the L1 cache.
template <int kTmm, bool kIsStreaming>
JITQUANT_INLINE void tile_load(const void* src, int64_t row_stride) {
  if constexpr (kIsStreaming) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(src), "r"(row_stride), "i"(kTmm) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(src), "r"(row_stride), "i"(kTmm) : "memory");
  }
}

template <int kTmm>
JITQUANT_INLINE void tile_store(void* dst, int64_t row_stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(dst), "r"(row_stride), "i"(kTmm) : "memory");
}

// Adds the matrix product of the unsigned inputs and the signed weights to the accumulators.
template <int kAccTmm, int kInputTmm, int kWeightsTmm>
JITQUANT_INLINE void tile_dpbusd() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kAccTmm), "i"(kInputTmm), "i"(kWeightsTmm));
}
#endif

}  // namespace turbo::amx
