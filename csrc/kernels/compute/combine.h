// The kernel of all pointwise ops. Each operand takes one tight loop over a block in the nearest cache.
#pragma once

#include "compute/finish.h"

namespace turbo::JITQUANT_SET {

// Replaces each parked value by `join(value, operand)`, for a block that starts at this row and column.
template <class Join>
JITQUANT_KERNEL void join_operand(const Parked parked, const Operand operand, int64_t first_row,
                                  int64_t first_column, Join join) {
  const auto* floats = static_cast<const float*>(operand.data);
  const auto* levels = static_cast<const uint8_t*>(operand.data);
  Floats* value = parked.values;
  const auto join_row = [&](auto read) {
    for_each_vector(parked.columns, [&](int64_t column, int count) {
      *value = join(value, read(first_column + column, count));
      ++value;
    });
  };
  for (int64_t row = first_row; row < first_row + parked.rows; ++row) {
    const int64_t start = row * operand.pitch;
    if (operand.is_repeated) {
      const float repeated = operand.is_float
                                 ? floats[start]
                                 : static_cast<float>(levels[start] - operand.zero_point) * operand.scale;
      join_row([=](int64_t, int) { return splat(repeated); });
    } else if (operand.is_float) {
      join_row([=](int64_t column, int count) { return load_floats(floats + start + column, count); });
    } else {
      join_row([=](int64_t column, int count) {
        return to_floats(load_levels(levels + start + column, count) - operand.zero_point) * operand.scale;
      });
    }
  }
}

inline void combine(const Combination& task, const Finish& finish) {
  constexpr int64_t kBlock = 1024;
  Floats values[kBlock / kLanes];
  int64_t targets[kBlock / kLanes];
  const int64_t block_rows = task.columns < kBlock ? kBlock / round_up(task.columns, kLanes) : 1;
  for (int64_t row = 0; row < task.rows; row += block_rows) {
    const int64_t rows = task.rows - row < block_rows ? task.rows - row : block_rows;
    for (int64_t index = 0; index < rows; ++index) {
      targets[index] = task.target + (row + index) * task.target_pitch;
    }
    for (int64_t column = 0; column < task.columns; column += kBlock) {
      const Parked parked{values, rows, task.columns - column < kBlock ? task.columns - column : kBlock,
                          targets, column};
      join_operand(parked, task.x, row, column, [](const Floats*, Floats x) { return x; });
      if (task.factor.data != nullptr) {
        join_operand(parked, task.factor, row, column,
                     [](const Floats* x, Floats factor) { return *x * factor; });
      }
      if (task.addend.data != nullptr) {
        join_operand(parked, task.addend, row, column,
                     [](const Floats* x, Floats addend) { return *x + addend; });
      }
      finish_parked(parked, finish);
    }
  }
}

}  // namespace turbo::JITQUANT_SET
