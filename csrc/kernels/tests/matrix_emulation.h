// The matrix unit's instructions, written out from Intel's manual. What would fault there aborts here.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace turbo::emulation {

struct MatrixRegister {
  int rows = 0;
  int row_bytes = 0;
  uint8_t bytes[16][64] = {};
};

inline thread_local MatrixRegister matrices[8];

inline void fault_unless(bool is_allowed) {
  if (!is_allowed) {
    std::abort();
  }
}

inline MatrixRegister& shaped(int number) {
  fault_unless(matrices[number].rows > 0);
  return matrices[number];
}

inline void shape_matrices(const uint8_t* rows, const uint16_t* row_bytes) {
  for (int number = 0; number < 8; ++number) {
    fault_unless(rows[number] <= 16 && row_bytes[number] <= 64 && row_bytes[number] % 4 == 0);
    matrices[number] = {rows[number], row_bytes[number]};
  }
}

inline void release_matrices() {
  for (MatrixRegister& matrix : matrices) {
    matrix.rows = 0;
  }
}

template <int kMatrix>
void clear_matrix() {
  std::memset(shaped(kMatrix).bytes, 0, sizeof matrices[0].bytes);
}

template <int kMatrix, bool kIsPassing>
void load_matrix(const void* source, int64_t pitch) {
  MatrixRegister& matrix = shaped(kMatrix);
  for (int row = 0; row < matrix.rows; ++row) {
    std::memcpy(matrix.bytes[row], static_cast<const uint8_t*>(source) + row * pitch, matrix.row_bytes);
  }
}

template <int kMatrix>
void store_matrix(void* target, int64_t pitch) {
  const MatrixRegister& matrix = shaped(kMatrix);
  for (int row = 0; row < matrix.rows; ++row) {
    std::memcpy(static_cast<uint8_t*>(target) + row * pitch, matrix.bytes[row], matrix.row_bytes);
  }
}

// It touches only these registers, so a sanitizer would just slow it.
__attribute__((no_sanitize("address", "undefined"))) inline void multiply(MatrixRegister& sums,
                                                                          const MatrixRegister& levels,
                                                                          const MatrixRegister& weights) {
  fault_unless(sums.rows == levels.rows && sums.row_bytes == weights.row_bytes &&
               levels.row_bytes == 4 * weights.rows);
  for (int row = 0; row < sums.rows; ++row) {
    for (int lane = 0; lane < sums.row_bytes; lane += 4) {
      uint32_t sum = 0;
      std::memcpy(&sum, &sums.bytes[row][lane], sizeof sum);
      for (int at = 0; at < levels.row_bytes; ++at) {
        sum += levels.bytes[row][at] * static_cast<int8_t>(weights.bytes[at / 4][lane + at % 4]);
      }
      std::memcpy(&sums.bytes[row][lane], &sum, sizeof sum);
    }
  }
}

template <int kSums, int kLevels, int kWeights>
void multiply_matrices() {
  multiply(shaped(kSums), shaped(kLevels), shaped(kWeights));
}

}  // namespace turbo::emulation
