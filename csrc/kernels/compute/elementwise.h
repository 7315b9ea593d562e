// The kernel of all elementwise ops. It works on a block that fits in the L1 cache, with one tight loop for
// each operand.
#pragma once

#include "compute/epilogue.h"

namespace turbo::JITQUANT_ISA {

// Replaces each spilled value by `combine(value, operand)`. The block starts at the given row and column.
template <class Combine>
JITQUANT_KERNEL void combine_operand(const SpilledRows spilled, const ElementwiseOperand operand,
                                     int64_t first_row, int64_t first_column, Combine combine) {
  const auto* floats = static_cast<const float*>(operand.data);
  const auto* quantized = static_cast<const uint8_t*>(operand.data);
  Floats* value = spilled.values;
  const auto combine_row = [&](auto read) {
    for_each_vector(spilled.columns, [&](int64_t column, int count) {
      *value = combine(value, read(first_column + column, count));
      ++value;
    });
  };
  for (int64_t row = first_row; row < first_row + spilled.rows; ++row) {
    const int64_t start = row * operand.row_stride;
    if (operand.is_broadcast) {
      const float broadcast = operand.is_float
                                  ? floats[start]
                                  : static_cast<float>(quantized[start] - operand.zero_point) * operand.scale;
      combine_row([=](int64_t, int) { return splat(broadcast); });
    } else if (operand.is_float) {
      combine_row([=](int64_t column, int count) { return load_floats(floats + start + column, count); });
    } else {
      combine_row([=](int64_t column, int count) {
        return to_floats(load_u8(quantized + start + column, count) - operand.zero_point) * operand.scale;
      });
    }
  }
}

inline void elementwise(const ElementwiseParams& params, const Epilogue& epilogue) {
  constexpr int64_t kBlockSize = 1024;
  Floats values[kBlockSize / kLanes];
  int64_t output_offsets[kBlockSize / kLanes];
  const int64_t block_rows = params.columns < kBlockSize ? kBlockSize / round_up(params.columns, kLanes) : 1;
  for (int64_t row = 0; row < params.rows; row += block_rows) {
    const int64_t rows = params.rows - row < block_rows ? params.rows - row : block_rows;
    for (int64_t index = 0; index < rows; ++index) {
      output_offsets[index] = params.output_offset + (row + index) * params.output_stride;
    }
    for (int64_t column = 0; column < params.columns; column += kBlockSize) {
      const SpilledRows spilled{values, rows,
                                params.columns - column < kBlockSize ? params.columns - column : kBlockSize,
                                output_offsets, column};
      combine_operand(spilled, params.x, row, column, [](const Floats*, Floats x) { return x; });
      if (params.factor.data != nullptr) {
        combine_operand(spilled, params.factor, row, column,
                        [](const Floats* x, Floats factor) { return *x * factor; });
      }
      if (params.addend.data != nullptr) {
        combine_operand(spilled, params.addend, row, column,
                        [](const Floats* x, Floats addend) { return *x + addend; });
      }
      apply_epilogue_spilled(spilled, epilogue);
    }
  }
}

}  // namespace turbo::JITQUANT_ISA
