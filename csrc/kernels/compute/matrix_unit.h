// The matrix kernel, where a matrix unit does the adding up. Its sums are finished like any others.
#pragma once

#include "compute/product.h"

namespace turbo::JITQUANT_SET {

// A block is two matrices of rows by two panels. Its sums take four registers, and its operands the rest.
constexpr int kBlockRows = 2 * kMatrixRows;
constexpr int kFirstLevels = 4;
constexpr int kFirstWeights = 6;

// The unit takes a row in equal steps, and leaves the last few quads to the vectors.
struct Steps {
  int count;
  int quads;

  int total() const { return count * quads; }
};

inline Steps steps_of(int quads) {
  const auto count = static_cast<int>(divide_up(quads, kMatrixRows));
  const Steps even{count, quads / count};
  const Steps full{quads / kMatrixRows, kMatrixRows};
  return even.total() > full.total() ? even : full;
}

inline MatrixShapes shapes_of(int rows, int quads) {
  MatrixShapes shapes;
  for (int matrix = 0; matrix < kMatrices; ++matrix) {
    const bool holds_levels = matrix >= kFirstLevels && matrix < kFirstWeights;
    shapes.rows[matrix] = matrix < kFirstWeights ? rows : quads;
    shapes.row_bytes[matrix] = holds_levels ? quads * kQuad : kLine;
  }
  return shapes;
}

// Calls `visit` with the constants from 0 to kCount - 1, where kCount is 1 or 2.
template <int kCount, class Visit>
JITQUANT_INLINE void for_each_matrix(Visit visit) {
  visit(std::integral_constant<int, 0>{});
  if constexpr (kCount == 2) {
    visit(std::integral_constant<int, 1>{});
  }
}

// Sums that the unit has left in `strip.begun`, to which the span's run is still to be added.
struct BegunSums {
  static constexpr int kRowsAtMost = 4;
  static constexpr int kSourceBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void value(Strip<kVectors>& strip, const Span& span, int first_row,
                                    Floats (&values)[kRows][kVectors]) {
    const uint8_t* sources[kRows];
    Ints sums[kRows][kVectors];
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      sums[row][vector] = strip.start[vector] + strip.begun[(first_row + row) * kVectors + vector];
    });
    if (span.runs->quads > 0) {
      JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) { sources[row] = span.sources[first_row + row]; }
      SharedQuads::add<false>(strip, sources, *span.runs, sums);
    }
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { values[row][vector] = to_floats(sums[row][vector]); });
  }
};

struct Block {
  const uint8_t* levels;
  int64_t pitch;
  // How many rows after the first matrix the second begins.
  int second_row;
  Steps steps;
};

template <int kDown, int kAcross, int kVectors>
JITQUANT_INLINE void add_up_block(const Block block, Strip<kVectors>& strip, int first_vector, Ints* sums) {
  const auto for_each_sum = [](auto visit) {
    for_each_matrix<kDown>(
        [&](auto down) { for_each_matrix<kAcross>([&](auto across) { visit(down, across); }); });
  };
  const uint8_t* levels = block.levels;
  const int64_t panel_bytes = strip.panel_bytes;
  const int8_t* lines = strip.lines + first_vector * panel_bytes;
  const uintptr_t ahead_step = strip.ahead_step;
  uintptr_t ahead = strip.ahead;
  for_each_sum([](auto down, auto across) { clear_matrix<2 * down + across>(); });
  for (int step = 0; step < block.steps.count; ++step) {
    for_each_sum([&](auto down, auto across) {
      if constexpr (across == 0) {
        load_matrix<kFirstLevels + down, false>(levels + down * block.second_row * block.pitch, block.pitch);
      }
      if constexpr (down == 0) {
        load_matrix<kFirstWeights + across, true>(lines + across * panel_bytes, kLine);
      }
      multiply_matrices<2 * down + across, kFirstLevels + down, kFirstWeights + across>();
    });
    for (const uintptr_t end = ahead + ahead_step; ahead < end; ahead += kLine) {
      fetch(ahead);
    }
    levels += block.steps.quads * kQuad;
    lines += block.steps.quads * kLine;
  }
  strip.ahead = ahead;
  for_each_sum([&](auto down, auto across) {
    store_matrix<2 * down + across>(sums + down * block.second_row * kVectors + first_vector + across,
                                    kVectors * kVectorBytes);
  });
}

// These lines arrive while the unit is busy.
template <int kVectors>
JITQUANT_INLINE void fetch_results(const float* result, const int64_t* targets, int rows) {
  for (int row = 0; row < rows; ++row) {
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      __builtin_prefetch(result + targets[row] + vector * kLanes);
    }
  }
}

template <int kVectors>
JITQUANT_KERNEL void run_strip_on_unit(const Product& product, Steps steps, int64_t channel,
                                       int64_t columns) {
  const Span& span = *product.spans;
  const int64_t blocks = divide_up(span.rows, kBlockRows) * divide_up(kVectors, 2);
  StripWork<kVectors> work;
  begin_strip<BegunSums>(work, product, channel, columns, divide_up(kVectors * steps.quads, blocks) * kLine);
  cancel_zero_point(product, span, channel, work.strip.start);
  const Run rest{steps.total() * kQuad, steps.total(), span.runs->quads - steps.total(), 0, 0};
  const int height = span.rows < kMatrixRows ? span.rows : kMatrixRows;
  const bool is_parked = !fits_in_registers(product.finish, columns);
  Ints sums[kBlockRows * kVectors];
  Floats parked[kBlockRows * kVectors];
  for (int row = 0; row < span.rows; row += kBlockRows) {
    const int rows = span.rows - row < kBlockRows ? span.rows - row : kBlockRows;
    // A matrix that would reach past the last row begins earlier, and so adds up some rows again.
    const int again = rows < height ? height - rows : 0;
    const Block block{span.sources[row - again] + product.source_shift, span.pitch, rows - height, steps};
    if (product.finish.result_is_float) {
      fetch_results<kVectors>(static_cast<float*>(product.finish.result) + work.target_shift,
                              span.targets + row, rows);
    }
    for (int vector = 0; vector < kVectors; vector += 2) {
      with_constant<2>(divide_up(rows, height), [&](auto down) {
        with_constant<2>(kVectors - vector, [&](auto across) {
          add_up_block<decltype(down)::value, decltype(across)::value>(block, work.strip, vector, sums);
        });
      });
    }
    work.strip.begun = sums + again * kVectors;
    const float* row_steps = span.steps == nullptr ? nullptr : span.steps + row;
    const Span begun{span.sources + row, span.targets + row, rows, &rest, 1, row_steps};
    run_rows<BegunSums>(work, begun, 0, rows, is_parked ? parked : nullptr);
    if (is_parked) {
      finish_parked({parked, rows, columns, begun.targets, work.target_shift}, product.finish);
    }
  }
}

inline void multiply_on_unit(const Product& product) {
  const Span& span = *product.spans;
  if (span.pitch == 0 || span.rows < kLeastUnitRows || span.runs->quads < kLeastUnitQuads) {
    return multiply<WholeSums<SharedQuads>>(product);
  }
  const Steps steps = steps_of(span.runs->quads);
  shape_matrices(shapes_of(span.rows < kMatrixRows ? span.rows : kMatrixRows, steps.quads));
  constexpr int kWidth = kTileVectors * kLanes;
  const int64_t channels = product.panels.channels;
  for (int64_t channel = 0; channel < channels; channel += kWidth) {
    const int64_t columns = channels - channel < kWidth ? channels - channel : kWidth;
    with_constant<kTileVectors>(divide_up(columns, kLanes), [&](auto vectors) {
      run_strip_on_unit<decltype(vectors)::value>(product, steps, channel, columns);
    });
  }
  release_matrices();
}

}  // namespace turbo::JITQUANT_SET
