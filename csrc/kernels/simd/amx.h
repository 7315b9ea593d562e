// AVX-512 with Intel's matrix unit, which has eight registers that each hold a matrix.
#pragma once

#define JITQUANT_SET amx
#define JITQUANT_HAS_MATRIX_UNIT

#include "simd/avx512.h"

#ifdef JITQUANT_EMULATED
#include "tests/matrix_emulation.h"
#endif

namespace turbo::amx {

constexpr int kMatrices = 8;
// A matrix has at most this many rows, of one vector each.
constexpr int kMatrixRows = 16;

struct MatrixShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[2 * kMatrices] = {};
  uint8_t rows[2 * kMatrices] = {};
};

#ifdef JITQUANT_EMULATED
inline void shape_matrices(const MatrixShapes& shapes) {
  emulation::shape_matrices(shapes.rows, shapes.row_bytes);
}
using emulation::clear_matrix;
using emulation::load_matrix;
using emulation::multiply_matrices;
using emulation::release_matrices;
using emulation::store_matrix;
#else
// GCC's intrinsics take no constant as a register's number, and do not say that they touch memory.
JITQUANT_INLINE void shape_matrices(const MatrixShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}
JITQUANT_INLINE void release_matrices() { asm volatile("tilerelease"); }

template <int kMatrix>
JITQUANT_INLINE void clear_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kMatrix));
}

// What `kIsPassing` does not displace other lines from the nearest cache.
template <int kMatrix, bool kIsPassing>
JITQUANT_INLINE void load_matrix(const void* source, int64_t pitch) {
  if constexpr (kIsPassing) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(pitch), "i"(kMatrix) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(pitch), "i"(kMatrix) : "memory");
  }
}

template <int kMatrix>
JITQUANT_INLINE void store_matrix(void* target, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(pitch), "i"(kMatrix) : "memory");
}

// For each quad of each row of levels, does what `dot` does with that quad's row of weights.
template <int kSums, int kLevels, int kWeights>
JITQUANT_INLINE void multiply_matrices() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLevels), "i"(kWeights));
}
#endif

}  // namespace turbo::amx
