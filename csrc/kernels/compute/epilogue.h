// Applies an Epilogue, either to a tile in registers or to rows that were spilled to memory. Both paths do
// the same arithmetic, so they give the same bits.
#pragma once

#include <cmath>

#include "compute/activations.h"

namespace turbo::JITQUANT_ISA {

// Returns whether `apply_epilogue_in_registers` can do all of this epilogue, for rows of this many columns.
inline bool epilogue_fits_in_registers(const Epilogue& epilogue, int64_t columns) {
  return epilogue.activation.kind == ActivationKind::kNone && epilogue.gate == nullptr &&
         !epilogue.residual_last && epilogue.multiplier == 1 && epilogue.addend == 0 &&
         (kHasMasks || columns % kLanes == 0);
}

template <int kRows, int kVectors, class Visit>
JITQUANT_INLINE void for_each_in_tile(Visit visit) {
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) { visit(row, vector); }
  }
}

template <int kVectors>
JITQUANT_INLINE void store_row(uint8_t* dst, const Floats (&values)[kVectors]) {
  if constexpr (kVectors == 4) {
    store_u8(dst, values[0], values[1], values[2], values[3]);
  } else {
    JITQUANT_UNROLL for (int first = 0; first + 1 < kVectors; first += 2) {
      store_u8(dst + first * kLanes, values[first], values[first + 1]);
    }
  }
  if constexpr (kVectors % 2 == 1) {
    store_u8(dst + (kVectors - 1) * kLanes, values[kVectors - 1]);
  }
}

// Only an ISA with masked stores may store a partial last vector.
template <int kVectors>
JITQUANT_INLINE void store_columns(uint8_t* dst, const Floats (&values)[kVectors], int columns) {
  if constexpr (kHasMasks) {
    if (!JITQUANT_LIKELY(columns == kVectors * kLanes)) {
      Bytes quantized;
      store_u8(reinterpret_cast<uint8_t*>(&quantized), values[0], values[1 % kVectors], values[2 % kVectors],
               values[3 % kVectors]);
      return store_bytes(dst, quantized, columns);
    }
  }
  store_row(dst, values);
}

// Where a tile is stored. Row i starts at `output_offsets[i] + output_base`.
struct TileOutput {
  const int64_t* output_offsets;
  int64_t output_base;
  int columns;
};

template <int kRows, int kVectors>
JITQUANT_INLINE void apply_epilogue_in_registers(Floats (&values)[kRows][kVectors], const Epilogue& epilogue,
                                                 const TileOutput tile) {
  const int last_count = kHasMasks ? tile.columns - (kVectors - 1) * kLanes : kLanes;
  const auto for_each_vector_in_tile = [&](auto visit) {
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      const int64_t pos = tile.output_offsets[row] + tile.output_base + vector * kLanes;
      visit(values[row][vector], pos, vector == kVectors - 1 ? last_count : kLanes);
    });
  };
  const Floats multiplier = splat(epilogue.residual_multiplier);
  if (epilogue.residual_is_float) {
    for_each_vector_in_tile([&](Floats& value, int64_t pos, int count) {
      value =
          fmadd(load_floats(static_cast<const float*>(epilogue.residual) + pos, count), multiplier, value);
    });
  } else if (epilogue.residual != nullptr) {
    for_each_vector_in_tile([&](Floats& value, int64_t pos, int count) {
      const Ints quantized = load_u8(static_cast<const uint8_t*>(epilogue.residual) + pos, count);
      value = fmadd(to_floats(quantized), multiplier, value);
    });
  }
  // `store_u8` already clamps at zero, which is usually all that a ReLU needs.
  if (epilogue.output_min > (epilogue.output_is_float ? -INFINITY : 0)) {
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      values[row][vector] = maximum(splat(epilogue.output_min), values[row][vector]);
    });
  }
  for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
    values[row][vector] = minimum(splat(epilogue.output_max), values[row][vector]);
  });
  if (epilogue.output_is_float) {
    auto* output = static_cast<float*>(epilogue.output);
    for_each_vector_in_tile(
        [&](Floats value, int64_t pos, int count) { store_floats(output + pos, value, count); });
    return;
  }
  uint8_t* output = static_cast<uint8_t*>(epilogue.output) + tile.output_base;
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    store_columns(output + tile.output_offsets[row], values[row], tile.columns);
  }
}

// Rows of values that were spilled to a buffer in the L1 cache, each padded to whole vectors. An activation
// function needs more registers than a microkernel leaves free, and runs faster in one loop over several
// tiles. The buffer's size must be a multiple of kBatchVectors.
struct SpilledRows {
  Floats* values;
  int64_t rows;
  int64_t columns;
  const int64_t* output_offsets;
  int64_t output_base;

  int64_t vectors() const { return rows * divide_up(columns, kLanes); }
};

// Calls `visit(value, output_offset, count)` for each vector.
template <class Visit>
JITQUANT_INLINE void for_each_spilled(const SpilledRows spilled, Visit visit) {
  Floats* value = spilled.values;
  for (int64_t row = 0; row < spilled.rows; ++row) {
    const int64_t row_offset = spilled.output_offsets[row] + spilled.output_base;
    for_each_vector(spilled.columns,
                    [&](int64_t column, int count) { visit(*value++, row_offset + column, count); });
  }
}

inline void add_residual(const SpilledRows& spilled, const Epilogue& epilogue) {
  const Floats multiplier = splat(epilogue.residual_multiplier);
  if (epilogue.residual_is_float) {
    const auto* residual = static_cast<const float*>(epilogue.residual);
    for_each_spilled(spilled, [=](Floats& value, int64_t pos, int count) {
      value = fmadd(load_floats(residual + pos, count), multiplier, value);
    });
  } else if (epilogue.residual != nullptr) {
    const auto* residual = static_cast<const uint8_t*>(epilogue.residual);
    for_each_spilled(spilled, [=](Floats& value, int64_t pos, int count) {
      value = fmadd(to_floats(load_u8(residual + pos, count)), multiplier, value);
    });
  }
}

JITQUANT_INLINE Floats scale_and_clamp(Floats value, const Epilogue& epilogue) {
  return clamp(fmadd(value, splat(epilogue.multiplier), splat(epilogue.addend)), epilogue.output_min,
               epilogue.output_max);
}

inline void store_spilled(const SpilledRows spilled, const Epilogue epilogue) {
  const auto scaled = [&](Floats value) { return scale_and_clamp(value, epilogue); };
  if (epilogue.output_is_float) {
    auto* output = static_cast<float*>(epilogue.output);
    for_each_spilled(spilled, [=](Floats value, int64_t pos, int count) {
      store_floats(output + pos, scaled(value), count);
    });
    return;
  }
  const Floats* value = spilled.values;
  for (int64_t row = 0; row < spilled.rows; ++row) {
    uint8_t* dst = static_cast<uint8_t*>(epilogue.output) + spilled.output_offsets[row] + spilled.output_base;
    int64_t left = spilled.columns;
    for (; left >= 2 * kLanes; left -= 2 * kLanes, dst += 2 * kLanes, value += 2) {
      store_u8(dst, scaled(value[0]), scaled(value[1]));
    }
    for_each_vector(
        left, [&](int64_t column, int count) { store_u8_partial(dst + column, scaled(*value++), count); });
  }
}

// Applies the activation function and stores the values in one pass. Each row must be a whole number of
// vectors. `Element` is the type of the output.
template <class Element, class Function>
JITQUANT_INLINE void activate_and_store(const SpilledRows spilled, const Epilogue epilogue,
                                        Function function) {
  constexpr bool kIsQuantized = sizeof(Element) == 1;
  Element* output = static_cast<Element*>(epilogue.output) + spilled.output_base;
  const int64_t* row_offset = spilled.output_offsets;
  int64_t column = 0;
  const auto store_next = [&](auto... values) {
    Element* dst = output + *row_offset + column;
    if constexpr (kIsQuantized) {
      store_u8(dst, scale_and_clamp(values, epilogue)...);
    } else {
      // This is what `scale_and_clamp` does to an unscaled output. It turns -0 into 0.
      ((store(dst, values + Floats{}), dst += kLanes), ...);
    }
    column += int64_t{sizeof...(values)} * kLanes;
    if (column == spilled.columns) {
      column = 0;
      ++row_offset;
    }
  };
  const bool has_whole_pairs = spilled.columns % (2 * kLanes) == 0;
  for (const Floats *value = spilled.values, *end = value + spilled.vectors(); value < end;
       value += kBatchVectors) {
    const auto batch = function(VectorBatch<kIsQuantized>{{value[0], value[1], value[2], value[3]}});
    if (JITQUANT_LIKELY(has_whole_pairs)) {
      store_next(batch.vectors[0], batch.vectors[1]);
      if (value + 2 < end) {
        store_next(batch.vectors[2], batch.vectors[3]);
      }
      continue;
    }
    JITQUANT_UNROLL for (int index = 0; index < kBatchVectors; ++index) {
      if (value + index < end) {
        store_next(batch.vectors[index]);
      }
    }
  }
}

template <bool kLowPrecision, class Function>
JITQUANT_INLINE void activate(const SpilledRows spilled, Function function) {
  for (Floats *value = spilled.values, *end = value + spilled.vectors(); value < end;
       value += kBatchVectors) {
    const auto batch = function(VectorBatch<kLowPrecision>{{value[0], value[1], value[2], value[3]}});
    JITQUANT_UNROLL for (int index = 0; index < kBatchVectors; ++index) {
      value[index] = batch.vectors[index];
    }
  }
}

JITQUANT_KERNEL void apply_epilogue_spilled(const SpilledRows& spilled, const Epilogue& epilogue) {
  for (int64_t padding = spilled.vectors(); padding % kBatchVectors != 0; ++padding) {
    spilled.values[padding] = Floats{};
  }
  if (!epilogue.residual_last) {
    add_residual(spilled, epilogue);
  }
  const bool ends_with_activation = epilogue.gate == nullptr && !epilogue.residual_last;
  const bool is_unscaled = epilogue.multiplier == 1 && epilogue.addend == 0 &&
                           epilogue.output_min == -INFINITY && epilogue.output_max == INFINITY;
  if (ends_with_activation && (!epilogue.output_is_float || is_unscaled) && spilled.columns % kLanes == 0) {
    return dispatch_activation(epilogue.activation, [&](auto function) {
      epilogue.output_is_float ? activate_and_store<float>(spilled, epilogue, function)
                               : activate_and_store<uint8_t>(spilled, epilogue, function);
    });
  }
  if (epilogue.activation.kind != ActivationKind::kNone) {
    dispatch_activation(epilogue.activation, [&](auto function) {
      epilogue.output_is_float ? activate<false>(spilled, function) : activate<true>(spilled, function);
    });
  }
  if (const float* gate = epilogue.gate) {
    for_each_spilled(spilled,
                     [=](Floats& value, int64_t pos, int count) { value *= load_floats(gate + pos, count); });
  }
  if (epilogue.residual_last) {
    add_residual(spilled, epilogue);
  }
  store_spilled(spilled, epilogue);
}

}  // namespace turbo::JITQUANT_ISA
