// The matrix kernel. It cuts channels into strips and rows into tiles, adds up each tile, and finishes it.
#pragma once

#include <type_traits>

#include "compute/sums.h"

namespace turbo::JITQUANT_SET {

// Calls `call` with a compile-time constant that equals `count`, which is from 1 to kMost.
template <int kMost, class Call>
JITQUANT_INLINE void with_constant(int64_t count, Call call) {
  if constexpr (kMost > 1) {
    if (count < kMost) {
      return with_constant<kMost - 1>(count, call);
    }
  }
  call(std::integral_constant<int, kMost>{});
}

template <int kVectors>
struct StripWork {
  Strip<kVectors> strip;
  Floats scale[kVectors];
  Floats bias[kVectors];
  const Finish* finish;
  int64_t target_shift;
  int columns;
};

// Rows of floats are too far apart for a CPU to foresee, so a tile fetches its rows' part of the next strip.
template <int kRows, int kVectors>
JITQUANT_INLINE void fetch_next_floats(const void* floats, const int64_t* targets, int64_t shift) {
  constexpr int kBytes = kVectors * kVectorBytes;
  for_each_in_tile<kRows, divide_up(kBytes, kLine)>([&](int row, int line) {
    fetch(reinterpret_cast<uintptr_t>(floats) + (targets[row] + shift) * sizeof(float) + kBytes +
          line * kLine);
  });
}

// Runs `tiles` tiles of one size. They are finished at once, unless there is a place to be `parked`.
template <class Sums, int kRows, int kVectors>
JITQUANT_KERNEL void run_tiles(StripWork<kVectors>& work, const Span span, int first_row, int tiles,
                               Floats* parked) {
  Strip<kVectors> strip = work.strip;
  for (const int end = first_row + tiles * kRows; first_row < end; first_row += kRows) {
    Floats values[kRows][kVectors];
    if (work.finish->result_is_float) {
      fetch_next_floats<kRows, kVectors>(work.finish->result, span.targets + first_row, work.target_shift);
      if (work.finish->residual_is_float) {
        fetch_next_floats<kRows, kVectors>(work.finish->residual, span.targets + first_row,
                                           work.target_shift);
      }
    }
    Sums::value(strip, span, first_row, values);
    if (span.steps != nullptr) {
      for_each_in_tile<kRows, kVectors>(
          [&](int row, int vector) { values[row][vector] *= span.steps[first_row + row]; });
    }
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      values[row][vector] = multiply_add(values[row][vector], work.scale[vector], work.bias[vector]);
    });
    if (parked == nullptr) {
      finish_in_registers(values, *work.finish, {span.targets + first_row, work.target_shift, work.columns});
    } else {
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) { *parked++ = values[row][vector]; });
    }
  }
  work.strip.ahead = strip.ahead;
}

// Runs some rows of a span. The last two tiles share what is left, as a tile of one row is slow.
template <class Sums, int kVectors>
JITQUANT_INLINE void run_rows(StripWork<kVectors>& work, const Span& span, int first_row, int rows,
                              Floats* parked) {
  constexpr int kMost = kVectors > kTileVectors ? 1 : Sums::kRowsAtMost;
  while (rows > 0) {
    int height = kMost;
    int tiles = rows / kMost - (rows % kMost == 0 ? 0 : 1);
    if (tiles <= 0) {
      height = rows <= kMost ? rows : (rows + 1) / 2;
      tiles = 1;
    }
    with_constant<kMost>(height, [&](auto constant) {
      run_tiles<Sums, decltype(constant)::value>(work, span, first_row, tiles, parked);
    });
    const int done = tiles * height;
    first_row += done;
    rows -= done;
    parked = parked == nullptr ? nullptr : parked + done * kVectors;
  }
}

// Taps in the padding are passed over, so only those that a span reads have a zero point to cancel.
template <int kVectors>
JITQUANT_INLINE void cancel_zero_point(const Product& product, const Span& span, int64_t channel,
                                       Ints (&start)[kVectors]) {
  const Panels& panels = product.panels;
  const int excess = kLevelShift - product.zero_point;
  JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    Ints weights{};
    for (const Run* run = span.runs; excess != 0 && run != span.runs + span.run_count; ++run) {
      const int32_t* sums = panels.tap_sums + channel + vector * kLanes;
      weights = Ints(Words(weights) + load<Words>(sums + run->end_tap * panels.tap_sums_pitch) -
                     load<Words>(sums + run->first_tap * panels.tap_sums_pitch));
    }
    start[vector] = Ints(Words(weights) * static_cast<uint32_t>(excess));
  }
}

template <int kVectors>
JITQUANT_INLINE void load_gains(const Product& product, int64_t channel, Floats (&scale)[kVectors],
                                Floats (&bias)[kVectors]) {
  const Panels& panels = product.panels;
  JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    const int64_t at = channel + vector * kLanes;
    bias[vector] =
        multiply_add(load<Floats>(panels.bias + at), splat(product.bias_gain), splat(product.bias_offset));
    scale[vector] = load<Floats>(panels.scale + at) * product.scale_gain;
  }
}

template <class Sums, int kVectors>
JITQUANT_INLINE void begin_strip(StripWork<kVectors>& work, const Product& product, int64_t channel,
                                 int64_t columns, uintptr_t ahead_step) {
  const Panels& panels = product.panels;
  Strip<kVectors>& strip = work.strip;
  strip.panel_bytes = panels.lines_per_panel * kLine;
  strip.lines = panels.lines + channel / kPanel * strip.panel_bytes;
  strip.source_shift = product.source_shift + channel * Sums::kSourceBytesPerChannel;
  strip.is_pair_safe = panels.is_pair_safe;
  strip.ahead = reinterpret_cast<uintptr_t>(strip.lines + divide_up(columns, kPanel) * strip.panel_bytes);
  strip.ahead_step = ahead_step;
  work.finish = &product.finish;
  work.target_shift = product.target_shift + channel;
  work.columns = static_cast<int>(columns);
  load_gains(product, channel, work.scale, work.bias);
}

template <class Sums, int kVectors>
JITQUANT_KERNEL void run_strip(const Product& product, int64_t channel, int64_t columns,
                               uintptr_t ahead_step) {
  StripWork<kVectors> work;
  begin_strip<Sums>(work, product, channel, columns, ahead_step);
  constexpr int kParkedRows = 6 * Sums::kRowsAtMost;
  Floats parked[round_up(kParkedRows * kVectors, kBatch)];
  const bool is_parked = !fits_in_registers(product.finish, columns);
  for (const Span* span = product.spans; span != product.spans + product.span_count; ++span) {
    cancel_zero_point(product, *span, channel, work.strip.start);
    if (!is_parked) {
      run_rows<Sums>(work, *span, 0, span->rows, nullptr);
      continue;
    }
    for (int row = 0; row < span->rows; row += kParkedRows) {
      const int rows = span->rows - row < kParkedRows ? span->rows - row : kParkedRows;
      run_rows<Sums>(work, *span, row, rows, parked);
      finish_parked({parked, rows, columns, span->targets + row, work.target_shift}, product.finish);
    }
  }
}

template <class Sums>
void multiply(const Product& product) {
  constexpr int kWidth = kTileVectors * kLanes;
  static_assert(kWidth % kPanel == 0, "a strip starts with a panel");
  int rows = 0;
  for (const Span* span = product.spans; span != product.spans + product.span_count; ++span) {
    rows += span->rows;
  }
  const int64_t channels = product.panels.channels;
  int64_t channel = 0;
  // One row waits only for memory, which is faster when several panels are read at once.
  if constexpr (Sums::kSourceBytesPerChannel == 0) {
    for (; rows == 1 && channel + kWideStrip <= channels; channel += kWideStrip) {
      run_strip<Sums, kWideStrip / kLanes>(product, channel, kWideStrip, 0);
    }
  }
  // At this pace, the next strip has arrived when this one is done.
  const int ahead_step = 1 + kWidth * kQuad * Sums::kRowsAtMost / rows;
  for (; channel < channels; channel += kWidth) {
    const int64_t columns = channels - channel < kWidth ? channels - channel : kWidth;
    with_constant<kTileVectors>(divide_up(columns, kLanes), [&](auto vectors) {
      run_strip<Sums, decltype(vectors)::value>(product, channel, columns,
                                                ahead_step < kLine ? ahead_step : kLine);
    });
  }
}

}  // namespace turbo::JITQUANT_SET
