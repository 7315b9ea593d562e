// The kernel of all elementwise ops. It combines its operands in registers. If the epilogue needs more than a
// clamp, it collects a block that fits in the L1 cache first.
#pragma once

#include "compute/epilogue.h"

namespace turbo::JITQUANT_ISA {

// Calls `visit(column, vectors, count)` for each part of a row. `vectors` is a compile-time constant, and
// `count` is the number of elements in each, which is kLanes unless there is one vector.
template <class Visit>
JITQUANT_INLINE void for_each_part(int64_t begin, int64_t end, Visit visit) {
  for (; begin + kNTileVectors * kLanes <= end; begin += kNTileVectors * kLanes) {
    visit(begin, std::integral_constant<int, kNTileVectors>{}, kLanes);
  }
  if (kNTileVectors > 2 && begin + 2 * kLanes <= end) {
    visit(begin, std::integral_constant<int, 2>{}, kLanes);
    begin += 2 * kLanes;
  }
  for_each_vector(end - begin, [&](int64_t column, int count) {
    visit(begin + column, std::integral_constant<int, 1>{}, count);
  });
}

template <int kVectors>
JITQUANT_INLINE void store_part(uint8_t* dst, const Floats (&values)[kVectors], int count) {
  count == kLanes ? store_row(dst, values) : store_u8_partial(dst, values[0], count);
}

// Calls `combine(value, operand)` for each vector of a part.
template <int kVectors, class Combine>
JITQUANT_INLINE void combine_operand(Floats (&values)[kVectors], const ElementwiseOperand& operand,
                                     int64_t row, int64_t column, int count, Combine combine) {
  const auto* floats = static_cast<const float*>(operand.data);
  const auto* quantized = static_cast<const uint8_t*>(operand.data);
  const int64_t start = row * operand.row_stride;
  const auto combine_all = [&](auto read) {
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      combine(values[vector], read(start + column + vector * kLanes));
    }
  };
  if (!JITQUANT_LIKELY(!operand.is_broadcast)) {
    const float broadcast = operand.is_float
                                ? floats[start]
                                : static_cast<float>(quantized[start] - operand.zero_point) * operand.scale;
    combine_all([=](int64_t) { return splat(broadcast); });
  } else if (operand.is_float) {
    combine_all([=](int64_t pos) { return load_floats(floats + pos, count); });
  } else {
    combine_all([&](int64_t pos) {
      return to_floats(load_u8(quantized + pos, count) - operand.zero_point) * operand.scale;
    });
  }
}

// Calls `finish(values, row, column, count)` with `x * factor + addend`, for each part of a rectangle.
template <class Finish>
JITQUANT_INLINE void combine_operands(const ElementwiseParams& params, int64_t first_row, int64_t rows,
                                      int64_t first_column, int64_t columns, Finish finish) {
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    for_each_part(first_column, first_column + columns, [&](int64_t column, auto vectors, int count) {
      Floats values[decltype(vectors)::value];
      combine_operand(values, params.x, row, column, count, [](Floats& value, Floats x) { value = x; });
      if (params.factor.data != nullptr) {
        combine_operand(values, params.factor, row, column, count,
                        [](Floats& value, Floats x) { value *= x; });
      }
      if (params.addend.data != nullptr) {
        combine_operand(values, params.addend, row, column, count,
                        [](Floats& value, Floats x) { value += x; });
      }
      finish(values, row, column, count);
    });
  }
}

JITQUANT_INLINE void finish_in_registers(const ElementwiseParams& params, const Epilogue& epilogue) {
  const auto finish = [&](auto& values, int64_t row, int64_t column, int count) {
    if (epilogue.activation.kind == ActivationKind::kClamp) {
      JITQUANT_UNROLL for (Floats& value : values) {
        value = clamp(value, epilogue.activation.alpha, epilogue.activation.beta);
      }
    }
    JITQUANT_UNROLL for (Floats& value : values) { value = scale_and_clamp(value, epilogue); }
    int64_t pos = params.output_offset + row * params.output_stride + column;
    if (!epilogue.output_is_float) {
      return store_part(static_cast<uint8_t*>(epilogue.output) + pos, values, count);
    }
    JITQUANT_UNROLL for (const Floats& value : values) {
      store_floats(static_cast<float*>(epilogue.output) + pos, value, count);
      pos += kLanes;
    }
  };
  combine_operands(params, 0, params.rows, 0, params.columns, finish);
}

JITQUANT_KERNEL void elementwise_in_registers(const ElementwiseParams params, const Epilogue epilogue) {
  finish_in_registers(params, epilogue);
}

// Returns whether the op only converts its operand, or multiplies it by a row of floats first.
inline bool only_scales(const ElementwiseParams& params, const Epilogue& epilogue) {
  const ElementwiseOperand& factor = params.factor;
  return epilogue.activation.kind == ActivationKind::kNone && params.addend.data == nullptr &&
         !params.x.is_broadcast && (factor.data == nullptr || (factor.is_float && !factor.is_broadcast));
}

// Restating what `only_scales` found lets the compiler drop the branches, which would take longer than the
// arithmetic of a short row.
template <bool kReadsFloats, bool kWritesFloats>
JITQUANT_KERNEL void scale_rows(ElementwiseParams params, Epilogue epilogue) {
  params.x.is_float = kReadsFloats;
  params.x.is_broadcast = params.factor.is_broadcast = false;
  params.factor.is_float = true;
  params.addend.data = nullptr;
  epilogue.activation.kind = ActivationKind::kNone;
  epilogue.output_is_float = kWritesFloats;
  finish_in_registers(params, epilogue);
}

JITQUANT_KERNEL void elementwise_spilled(const ElementwiseParams params, const Epilogue& epilogue) {
  constexpr int64_t kBlockSize = 1024;
  Floats block[kBlockSize / kLanes];
  int64_t output_offsets[kBlockSize / kLanes];
  const int64_t block_rows = params.columns < kBlockSize ? kBlockSize / round_up(params.columns, kLanes) : 1;
  for (int64_t row = 0; row < params.rows; row += block_rows) {
    const int64_t rows = params.rows - row < block_rows ? params.rows - row : block_rows;
    for (int64_t index = 0; index < rows; ++index) {
      output_offsets[index] = params.output_offset + (row + index) * params.output_stride;
    }
    for (int64_t column = 0; column < params.columns; column += kBlockSize) {
      const int64_t columns = params.columns - column < kBlockSize ? params.columns - column : kBlockSize;
      Floats* next = block;
      combine_operands(params, row, rows, column, columns, [&](const auto& values, int64_t, int64_t, int) {
        JITQUANT_UNROLL for (const Floats& value : values) { *next++ = value; }
      });
      apply_epilogue_spilled({block, rows, columns, output_offsets, column}, epilogue);
    }
  }
}

inline void elementwise(const ElementwiseParams& params, const Epilogue& epilogue) {
  const ActivationKind kind = epilogue.activation.kind;
  if ((kind != ActivationKind::kNone && kind != ActivationKind::kClamp) || epilogue.residual != nullptr ||
      epilogue.gate != nullptr) {
    elementwise_spilled(params, epilogue);
  } else if (!only_scales(params, epilogue)) {
    elementwise_in_registers(params, epilogue);
  } else if (params.x.is_float) {
    (epilogue.output_is_float ? scale_rows<true, true> : scale_rows<true, false>)(params, epilogue);
  } else {
    (epilogue.output_is_float ? scale_rows<false, true> : scale_rows<false, false>)(params, epilogue);
  }
}

// Each part's gains and biases stay in registers while it goes down the rows.
JITQUANT_KERNEL void requantize_channels(const RequantizeParams params) {
  for_each_part(0, params.channels, [&](int64_t channel, auto vectors, int count) {
    constexpr int kVectors = decltype(vectors)::value;
    Floats gain[kVectors];
    Floats bias[kVectors];
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      gain[vector] = load_floats(params.gain + channel + vector * kLanes, count);
      bias[vector] = load_floats(params.bias + channel + vector * kLanes, count);
    }
    for (int64_t row = 0; row < params.rows; ++row) {
      Floats values[kVectors];
      JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const Ints x = load_u8(params.x + row * params.channels + channel + vector * kLanes, count);
        values[vector] = clamp(fmadd(to_floats(x), gain[vector], bias[vector]), params.low, params.high);
      }
      store_part(params.output + row * params.output_stride + channel, values, count);
    }
  });
}

}  // namespace turbo::JITQUANT_ISA
