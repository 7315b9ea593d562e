// Depthwise convolution for common windows. The kernel slides along a row and reads each input column once.
// It adds that column to every output pixel whose window contains it, and keeps those pixels' accumulators in
// registers.
#pragma once

#include "compute/gemm.h"

namespace turbo::JITQUANT_ISA {

template <int kTaps, int kStride, int kVectors, bool kSplitInput>
class SlidingWindow {
 public:
  JITQUANT_INLINE SlidingWindow(const GemmParams& gemm, const SlidingWindowParams& sliding, int64_t channel)
      : channel_(channel),
        channels_(gemm.nr_blocks.channels),
        input_width_(sliding.input_width),
        padding_(Ints(Bytes{} + static_cast<uint8_t>(gemm.zero_point))) {
    const KSegment whole_window{0, 0, 0, 0, 1};
    init_accumulators(gemm, {nullptr, nullptr, 0, &whole_window, 1}, channel, initial_acc_);
    load_scale_and_bias(gemm, channel, scale_, bias_);
    constexpr int kNrBlockBytes = kRowGroups * kTaps * kPackedRowBytes;
    const int8_t* packed_rows = gemm.nr_blocks.packed_rows + channel / kNR * kNrBlockBytes;
    for_each_in_tile<kRowGroups * kTaps, kVectors>([&](int packed_row, int vector) {
      const int first = vector * kLanes;
      weights_[packed_row][vector] = load<Ints>(packed_rows + first / kNR * kNrBlockBytes +
                                                packed_row * kPackedRowBytes + first % kNR * kKR);
    });
  }

  // Starts an output row by reading all but the last kStride columns of its first window.
  JITQUANT_INLINE void begin_row(const SlidingWindowParams& sliding, int64_t row) {
    JITQUANT_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      rows_[tap] = sliding.input_rows[row * kTaps + tap] + channel_;
    }
    for_each_in_tile<kPendingPixels, kVectors>(
        [&](int pixel, int vector) { acc_[pixel][vector] = initial_acc_[vector]; });
    column_ = sliding.first_column;
    JITQUANT_UNROLL for (int tap = 0; tap < kTaps - kStride; ++tap) { read_column(tap); }
  }

  JITQUANT_INLINE void next_pixel(Floats* values) {
    JITQUANT_UNROLL for (int tap = kTaps - kStride; tap < kTaps; ++tap) { read_column(tap); }
    for_each_in_tile<kPendingPixels, kVectors>([&](int pixel, int vector) {
      if (pixel == 0) {
        values[vector] = fmadd(to_floats(acc_[0][vector]), scale_[vector], bias_[vector]);
      }
      acc_[pixel][vector] = pixel + 1 < kPendingPixels ? acc_[pixel + 1][vector] : initial_acc_[vector];
    });
  }

 private:
  // A row group is four rows of the window, whose values in one column form a K group.
  static constexpr int kRowGroups = divide_up(kTaps, kKR);
  static constexpr int kPendingPixels = divide_up(kTaps, kStride);

  // Reads the next input column, which is column `tap` of the first pending pixel's window.
  JITQUANT_INLINE void read_column(int tap) {
    const bool is_inside = static_cast<uint64_t>(column_) < static_cast<uint64_t>(input_width_);
    if (JITQUANT_LIKELY(is_inside)) {
      JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const int64_t pos = column_ * channels_ + vector * kLanes;
        add_k_groups(load_interleaved<kRowGroups == 1 ? kTaps : kKR>(rows_, pos), 0, tap, vector);
        if constexpr (kRowGroups == 2) {
          add_k_groups(load_interleaved<kTaps - kKR>(rows_ + kKR, pos), 1, tap, vector);
        }
      }
    } else {
      for_each_in_tile<kRowGroups, kVectors>(
          [&](int row_group, int vector) { add_k_groups(padding_, row_group, tap, vector); });
    }
    ++column_;
  }

  JITQUANT_INLINE void add_k_groups(Ints k_groups, int row_group, int tap, int vector) {
    JITQUANT_UNROLL for (int pixel = 0; pixel < kPendingPixels; ++pixel) {
      if (const int own_tap = tap - pixel * kStride; own_tap >= 0) {
        Ints& acc = acc_[pixel][vector];
        acc = dot_accumulate<kSplitInput>(acc, k_groups, weights_[row_group * kTaps + own_tap][vector]);
      }
    }
  }

  const int64_t channel_;
  const int64_t channels_;
  const int64_t input_width_;
  const Ints padding_;
  Ints initial_acc_[kVectors];
  Floats scale_[kVectors];
  Floats bias_[kVectors];
  Ints weights_[kRowGroups * kTaps][kVectors];
  Ints acc_[kPendingPixels][kVectors];
  const uint8_t* rows_[kTaps];
  int64_t column_ = 0;
};

// Returns whether the epilogue does nothing but apply an upper bound and store quantized values.
inline bool only_quantizes(const Epilogue& epilogue, int columns) {
  return epilogue_fits_in_registers(epilogue, columns) && (kHasMasks || columns % kNR == 0) &&
         epilogue.residual == nullptr && !epilogue.output_is_float && epilogue.output_min <= 0;
}

template <int kVectors, class Window>
JITQUANT_INLINE void slide_and_quantize(Window& window, const SlidingWindowParams& sliding,
                                        const Epilogue& epilogue, const TileOutput tile) {
  uint8_t* output = static_cast<uint8_t*>(epilogue.output) + tile.output_base;
  const Floats output_max = splat(epilogue.output_max);
  const int64_t* output_offset = tile.output_offsets;
  for (int64_t row = 0; row < sliding.height; ++row) {
    window.begin_row(sliding, row);
    for (const int64_t* end = output_offset + sliding.width; output_offset != end; ++output_offset) {
      Floats values[kVectors];
      window.next_pixel(values);
      JITQUANT_UNROLL for (Floats& value : values) { value = minimum(output_max, value); }
      store_columns(output + *output_offset, values, tile.columns);
    }
  }
}

template <int kVectors, class Window>
JITQUANT_INLINE void slide_and_spill(Window& window, const SlidingWindowParams& sliding,
                                     const Epilogue& epilogue, const TileOutput tile) {
  Floats values[round_up(kMaxSlidingPixels * kVectors, kBatchVectors)];
  SpilledRows spilled{values, 0, tile.columns, tile.output_offsets, tile.output_base};
  // Vectors past the last column are overwritten by the next pixel.
  const int64_t row_stride = divide_up(tile.columns, kLanes);
  for (int64_t row = 0; row < sliding.height; ++row) {
    window.begin_row(sliding, row);
    for (Floats *pixel = values + spilled.rows * row_stride, *end = pixel + sliding.width * row_stride;
         pixel != end; pixel += row_stride) {
      window.next_pixel(pixel);
    }
    spilled.rows += sliding.width;
    if (spilled.rows + sliding.width > kMaxSlidingPixels || row + 1 == sliding.height) {
      apply_epilogue_spilled(spilled, epilogue);
      spilled.output_offsets += spilled.rows;
      spilled.rows = 0;
    }
  }
}

template <int kWindow, int kVectors, bool kSplitInput>
JITQUANT_KERNEL void slide_n_tile(const GemmParams& gemm, const SlidingWindowParams sliding, int64_t channel,
                                  int columns) {
  constexpr SquareWindow kShape = kSquareWindows[kWindow];
  SlidingWindow<kShape.taps, kShape.stride, kVectors, kSplitInput> window(gemm, sliding, channel);
  const TileOutput tile{sliding.output_offsets, channel, columns};
  if (only_quantizes(gemm.epilogue, columns)) {
    slide_and_quantize<kVectors>(window, sliding, gemm.epilogue, tile);
  } else {
    slide_and_spill<kVectors>(window, sliding, gemm.epilogue, tile);
  }
}

inline void depthwise_sliding(const GemmParams& gemm, const SlidingWindowParams& sliding) {
  constexpr int kNTile = kNTileVectors * kLanes;
  const int64_t channels = gemm.nr_blocks.channels;
  for (int64_t channel = 0; channel < channels; channel += kNTile) {
    const auto columns = static_cast<int>(channels - channel < kNTile ? channels - channel : kNTile);
    dispatch_constant<std::extent_v<decltype(kSquareWindows)>>(sliding.window + 1, [&](auto window_number) {
      dispatch_constant<kNTile / kNR>(divide_up(columns, kNR), [&](auto nr_blocks) {
        constexpr int kWindow = decltype(window_number)::value - 1;
        constexpr int kVectors = decltype(nr_blocks)::value * kNR / kLanes;
        if (gemm.nr_blocks.is_pair_safe) {
          slide_n_tile<kWindow, kVectors, false>(gemm, sliding, channel, columns);
        } else {
          slide_n_tile<kWindow, kVectors, kDotSaturates>(gemm, sliding, channel, columns);
        }
      });
    });
  }
}

}  // namespace turbo::JITQUANT_ISA
