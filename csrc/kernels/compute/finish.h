// Takes values through a Finish. Both ways here do the same arithmetic, so it never shows which one ran.
#pragma once

#include <cmath>

#include "compute/curves.h"

namespace turbo::JITQUANT_SET {

// Whether `finish_in_registers` does all that is asked, for rows of so many columns.
inline bool fits_in_registers(const Finish& finish, int64_t columns) {
  return finish.activation.curve == Curve::kNone && finish.gate == nullptr && !finish.residual_last &&
         finish.gain == 1 && finish.offset == 0 && (kHasMasks || columns % kLanes == 0);
}

template <int kRows, int kVectors, class Visit>
JITQUANT_INLINE void for_each_in_tile(Visit visit) {
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) { visit(row, vector); }
  }
}

template <int kVectors>
JITQUANT_INLINE void store_row(uint8_t* target, const Floats (&values)[kVectors]) {
  if constexpr (kVectors == 4) {
    store_levels(target, values[0], values[1], values[2], values[3]);
  } else {
    JITQUANT_UNROLL for (int first = 0; first + 1 < kVectors; first += 2) {
      store_levels(target + first * kLanes, values[first], values[first + 1]);
    }
  }
  if constexpr (kVectors % 2 == 1) {
    store_levels(target + (kVectors - 1) * kLanes, values[kVectors - 1]);
  }
}

// Only a set with masks may leave out some of the last vector.
template <int kVectors>
JITQUANT_INLINE void store_columns(uint8_t* target, const Floats (&values)[kVectors], int columns) {
  if constexpr (kHasMasks) {
    if (!JITQUANT_USUALLY(columns == kVectors * kLanes)) {
      Bytes levels;
      store_levels(reinterpret_cast<uint8_t*>(&levels), values[0], values[1 % kVectors], values[2 % kVectors],
                   values[3 % kVectors]);
      return store_bytes(target, levels, columns);
    }
  }
  store_row(target, values);
}

// Where the rows of a tile go. Each starts `shift` past its target.
struct Place {
  const int64_t* targets;
  int64_t shift;
  int columns;
};

template <int kRows, int kVectors>
JITQUANT_INLINE void finish_in_registers(Floats (&values)[kRows][kVectors], const Finish& finish,
                                         const Place place) {
  const int last_count = kHasMasks ? place.columns - (kVectors - 1) * kLanes : kLanes;
  const auto for_each_vector_in_tile = [&](auto visit) {
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      const int64_t at = place.targets[row] + place.shift + vector * kLanes;
      visit(values[row][vector], at, vector == kVectors - 1 ? last_count : kLanes);
    });
  };
  const Floats gain = splat(finish.residual_gain);
  if (finish.residual_is_float) {
    for_each_vector_in_tile([&](Floats& value, int64_t at, int count) {
      value = multiply_add(load_floats(static_cast<const float*>(finish.residual) + at, count), gain, value);
    });
  } else if (finish.residual != nullptr) {
    for_each_vector_in_tile([&](Floats& value, int64_t at, int count) {
      const Ints levels = load_levels(static_cast<const uint8_t*>(finish.residual) + at, count);
      value = multiply_add(to_floats(levels), gain, value);
    });
  }
  // Levels stop at zero as they are stored, which is all that a ReLU usually needs.
  if (finish.low > (finish.result_is_float ? -INFINITY : 0)) {
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { values[row][vector] = greater(splat(finish.low), values[row][vector]); });
  }
  for_each_in_tile<kRows, kVectors>(
      [&](int row, int vector) { values[row][vector] = lesser(splat(finish.high), values[row][vector]); });
  if (finish.result_is_float) {
    auto* result = static_cast<float*>(finish.result);
    for_each_vector_in_tile(
        [&](Floats value, int64_t at, int count) { store_floats(result + at, value, count); });
    return;
  }
  uint8_t* result = static_cast<uint8_t*>(finish.result) + place.shift;
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    store_columns(result + place.targets[row], values[row], place.columns);
  }
}

// Rows of values that wait in the nearest cache, each in a whole number of vectors. A curve needs more
// registers than a tile leaves, and takes less time in one loop over several tiles. The buffer is a whole
// number of batches.
struct Parked {
  Floats* values;
  int64_t rows;
  int64_t columns;
  const int64_t* targets;
  int64_t shift;

  int64_t vectors() const { return rows * divide_up(columns, kLanes); }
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

JITQUANT_INLINE Floats settle(Floats value, const Finish& finish) {
  return clamp(multiply_add(value, splat(finish.gain), splat(finish.offset)), finish.low, finish.high);
}

inline void store_parked(const Parked parked, const Finish finish) {
  const auto settled = [&](Floats value) { return settle(value, finish); };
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

// Takes rows that are whole pairs of vectors through their curve to levels, without putting them down.
template <class Function>
JITQUANT_INLINE void activate_and_store(const Parked parked, const Finish finish, Function curve) {
  uint8_t* result = static_cast<uint8_t*>(finish.result) + parked.shift;
  const int64_t* target = parked.targets;
  int64_t column = 0;
  const auto store_pair = [&](Floats first, Floats second) {
    store_levels(result + *target + column, settle(first, finish), settle(second, finish));
    column += 2 * kLanes;
    if (column == parked.columns) {
      column = 0;
      ++target;
    }
  };
  for (const Floats *value = parked.values, *end = value + parked.vectors(); value < end; value += kBatch) {
    const auto batch = curve(Batch<true>{{value[0], value[1], value[2], value[3]}});
    store_pair(batch.vectors[0], batch.vectors[1]);
    if (value + 2 < end) {
      store_pair(batch.vectors[2], batch.vectors[3]);
    }
  }
}

template <bool kIsCoarse, class Function>
JITQUANT_INLINE void activate(const Parked parked, Function curve) {
  for (Floats *value = parked.values, *end = value + parked.vectors(); value < end; value += kBatch) {
    const auto batch = curve(Batch<kIsCoarse>{{value[0], value[1], value[2], value[3]}});
    JITQUANT_UNROLL for (int index = 0; index < kBatch; ++index) { value[index] = batch.vectors[index]; }
  }
}

JITQUANT_KERNEL void finish_parked(const Parked& parked, const Finish& finish) {
  for (int64_t spare = parked.vectors(); spare % kBatch != 0; ++spare) {
    parked.values[spare] = Floats{};
  }
  if (!finish.residual_last) {
    add_residual(parked, finish);
  }
  const bool ends_with_curve = finish.gate == nullptr && !finish.residual_last;
  if (ends_with_curve && !finish.result_is_float && parked.columns % (2 * kLanes) == 0) {
    return with_curve(finish.activation, [&](auto curve) { activate_and_store(parked, finish, curve); });
  }
  if (finish.activation.curve != Curve::kNone) {
    with_curve(finish.activation, [&](auto curve) {
      finish.result_is_float ? activate<false>(parked, curve) : activate<true>(parked, curve);
    });
  }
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
