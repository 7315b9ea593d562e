// Takes values through a Finish. Both ways here do the same arithmetic, so it never shows which one ran.
#pragma once

#include "compute/curves.h"

namespace turbo::JITQUANT_SET {

// Whether `finish_in_registers` does all that is asked.
inline bool fits_in_registers(const Finish& finish) {
  return finish.activation.curve == Curve::kNone && finish.gate == nullptr && !finish.residual_last &&
         finish.gain == 1 && finish.offset == 0;
}

template <int kRows, int kVectors, class Visit>
JITQUANT_INLINE void for_each_in_tile(Visit visit) {
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) { visit(row, vector); }
  }
}

template <int kVectors>
JITQUANT_INLINE void store_row(uint8_t* target, const Floats (&values)[kVectors]) {
  JITQUANT_UNROLL for (int pair = 0; pair < kVectors / 2; ++pair) {
    store_levels(target + 2 * pair * kLanes, values[2 * pair], values[2 * pair + 1]);
  }
  if constexpr (kVectors % 2 == 1) {
    store_levels(target + (kVectors - 1) * kLanes, values[kVectors - 1]);
  }
}

template <int kRows, int kVectors>
JITQUANT_INLINE void finish_in_registers(Floats (&values)[kRows][kVectors], const Finish& finish,
                                         const int64_t* targets, int64_t shift) {
  const auto add_residual = [&](auto read) {
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      const Floats residual = read(targets[row] + shift + vector * kLanes);
      values[row][vector] = multiply_add(residual, splat(finish.residual_gain), values[row][vector]);
    });
  };
  if (finish.residual_is_float) {
    add_residual([&](int64_t at) { return load<Floats>(static_cast<const float*>(finish.residual) + at); });
  } else if (finish.residual != nullptr) {
    add_residual(
        [&](int64_t at) { return to_floats(widen(static_cast<const uint8_t*>(finish.residual) + at)); });
  }
  for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
    values[row][vector] = clamp(values[row][vector], finish.low, finish.high);
  });
  if (finish.result_is_float) {
    float* result = static_cast<float*>(finish.result) + shift;
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { store(result + targets[row] + vector * kLanes, values[row][vector]); });
  } else {
    uint8_t* result = static_cast<uint8_t*>(finish.result) + shift;
    JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) { store_row(result + targets[row], values[row]); }
  }
}

// Rows of values that wait in the nearest cache, each in a whole number of vectors. A curve needs more
// registers than a tile leaves, and takes less time in one loop over several tiles.
struct Parked {
  Floats* values;
  int64_t rows;
  int64_t columns;
  const int64_t* targets;
  int64_t shift;

  int64_t vectors() const { return divide_up(columns, kLanes); }
};

// Calls `visit(value, target, count)` for each vector.
template <class Visit>
JITQUANT_INLINE void for_each_parked(const Parked parked, Visit visit) {
  Floats* value = parked.values;
  for (int64_t row = 0; row < parked.rows; ++row) {
    const int64_t target = parked.targets[row] + parked.shift;
    for_each_vector(parked.columns,
                    [&](int64_t column, int count) { visit(*value++, target + column, count); });
  }
}

inline void add_residual(const Parked& parked, const Finish& finish) {
  const Floats gain = splat(finish.residual_gain);
  if (finish.residual_is_float) {
    const auto* residual = static_cast<const float*>(finish.residual);
    for_each_parked(parked, [=](Floats& value, int64_t at, int count) {
      value = multiply_add(load_floats(residual + at, count), gain, value);
    });
  } else if (finish.residual != nullptr) {
    const auto* residual = static_cast<const uint8_t*>(finish.residual);
    for_each_parked(parked, [=](Floats& value, int64_t at, int count) {
      value = multiply_add(to_floats(load_levels(residual + at, count)), gain, value);
    });
  }
}

inline void store_parked(const Parked parked, const Finish finish) {
  const auto settled = [=](Floats value) {
    return clamp(multiply_add(value, splat(finish.gain), splat(finish.offset)), finish.low, finish.high);
  };
  if (finish.result_is_float) {
    auto* result = static_cast<float*>(finish.result);
    for_each_parked(parked, [=](Floats value, int64_t at, int count) {
      store_floats(result + at, settled(value), count);
    });
    return;
  }
  const Floats* value = parked.values;
  for (int64_t row = 0; row < parked.rows; ++row) {
    uint8_t* target = static_cast<uint8_t*>(finish.result) + parked.targets[row] + parked.shift;
    int64_t left = parked.columns;
    for (; left >= 2 * kLanes; left -= 2 * kLanes, target += 2 * kLanes, value += 2) {
      store_levels(target, settled(value[0]), settled(value[1]));
    }
    for_each_vector(left, [&](int64_t column, int count) {
      store_some_levels(target + column, settled(*value++), count);
    });
  }
}

JITQUANT_KERNEL void finish_parked(const Parked& parked, const Finish& finish) {
  if (!finish.residual_last) {
    add_residual(parked, finish);
  }
  activate(parked.values, parked.rows * parked.vectors(), finish.activation);
  if (const float* gate = finish.gate) {
    for_each_parked(parked,
                    [=](Floats& value, int64_t at, int count) { value *= load_floats(gate + at, count); });
  }
  if (finish.residual_last) {
    add_residual(parked, finish);
  }
  store_parked(parked, finish);
}

}  // namespace turbo::JITQUANT_SET
