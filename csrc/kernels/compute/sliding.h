// The depthwise kernel for common windows. It slides along a row, and reads each column of the input once:
// that column's quads go to all the pixels whose windows hold it, and their sums wait in registers.
#pragma once

#include "compute/product.h"

namespace turbo::JITQUANT_SET {

template <int kTaps, int kStride, int kVectors, bool kInHalves>
class Slider {
 public:
  JITQUANT_INLINE Slider(const Product& product, const Sliding& task, int64_t channel)
      : channel_(channel),
        channels_(product.panels.channels),
        input_width_(task.input_width),
        padding_(Ints(Bytes{} + static_cast<uint8_t>(product.zero_point))) {
    const Run whole_window{0, 0, 0, 0, 1};
    cancel_zero_point(product, {nullptr, nullptr, 0, &whole_window, 1}, channel, start_);
    load_gains(product, channel, scale_, bias_);
    constexpr int kPanelBytes = kPlanes * kTaps * kLine;
    const int8_t* lines = product.panels.lines + channel / kPanel * kPanelBytes;
    for_each_in_tile<kPlanes * kTaps, kVectors>([&](int line, int vector) {
      const int first = vector * kLanes;
      weights_[line][vector] =
          load<Ints>(lines + first / kPanel * kPanelBytes + line * kLine + first % kPanel * kQuad);
    });
  }

  // Reads all but the last columns of a row's first window.
  JITQUANT_INLINE void begin_row(const Sliding& task, int64_t row) {
    JITQUANT_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      rows_[tap] = task.sources[row * kTaps + tap] + channel_;
    }
    for_each_in_tile<kWaiting, kVectors>(
        [&](int pixel, int vector) { sums_[pixel][vector] = start_[vector]; });
    column_ = task.first_column;
    JITQUANT_UNROLL for (int tap = 0; tap < kTaps - kStride; ++tap) { read_column(tap); }
  }

  JITQUANT_INLINE void next_pixel(Floats* values) {
    JITQUANT_UNROLL for (int tap = kTaps - kStride; tap < kTaps; ++tap) { read_column(tap); }
    for_each_in_tile<kWaiting, kVectors>([&](int pixel, int vector) {
      if (pixel == 0) {
        values[vector] = multiply_add(to_floats(sums_[0][vector]), scale_[vector], bias_[vector]);
      }
      sums_[pixel][vector] = pixel + 1 < kWaiting ? sums_[pixel + 1][vector] : start_[vector];
    });
  }

 private:
  // A plane is four rows of the window.
  static constexpr int kPlanes = divide_up(kTaps, kQuad);
  static constexpr int kWaiting = divide_up(kTaps, kStride);

  // The next column is this tap of the first waiting pixel.
  JITQUANT_INLINE void read_column(int tap) {
    const bool is_inside = static_cast<uint64_t>(column_) < static_cast<uint64_t>(input_width_);
    if (JITQUANT_USUALLY(is_inside)) {
      JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const int64_t at = column_ * channels_ + vector * kLanes;
        add_quads(stack<kPlanes == 1 ? kTaps : kQuad>(rows_, at), 0, tap, vector);
        if constexpr (kPlanes == 2) {
          add_quads(stack<kTaps - kQuad>(rows_ + kQuad, at), 1, tap, vector);
        }
      }
    } else {
      for_each_in_tile<kPlanes, kVectors>(
          [&](int plane, int vector) { add_quads(padding_, plane, tap, vector); });
    }
    ++column_;
  }

  JITQUANT_INLINE void add_quads(Ints quads, int plane, int tap, int vector) {
    JITQUANT_UNROLL for (int pixel = 0; pixel < kWaiting; ++pixel) {
      if (const int own_tap = tap - pixel * kStride; own_tap >= 0) {
        Ints& sums = sums_[pixel][vector];
        sums = add_products<kInHalves>(sums, quads, weights_[plane * kTaps + own_tap][vector]);
      }
    }
  }

  const int64_t channel_;
  const int64_t channels_;
  const int64_t input_width_;
  const Ints padding_;
  Ints start_[kVectors];
  Floats scale_[kVectors];
  Floats bias_[kVectors];
  Ints weights_[kPlanes * kTaps][kVectors];
  Ints sums_[kWaiting][kVectors];
  const uint8_t* rows_[kTaps];
  int64_t column_ = 0;
};

// Whether values become levels with no more ado than a limit above.
inline bool only_rounds(const Finish& finish, int columns) {
  return fits_in_registers(finish, columns) && (kHasMasks || columns % kPanel == 0) &&
         finish.residual == nullptr && !finish.result_is_float && finish.low <= 0;
}

template <int kVectors, class AnySlider>
JITQUANT_INLINE void slide_to_levels(AnySlider& slider, const Sliding& task, const Finish& finish,
                                     const Place place) {
  uint8_t* result = static_cast<uint8_t*>(finish.result) + place.shift;
  const Floats high = splat(finish.high);
  const int64_t* target = place.targets;
  for (int64_t row = 0; row < task.height; ++row) {
    slider.begin_row(task, row);
    for (const int64_t* end = target + task.width; target != end; ++target) {
      Floats values[kVectors];
      slider.next_pixel(values);
      JITQUANT_UNROLL for (Floats& value : values) { value = lesser(high, value); }
      store_columns(result + *target, values, place.columns);
    }
  }
}

template <int kVectors, class AnySlider>
JITQUANT_INLINE void slide_and_park(AnySlider& slider, const Sliding& task, const Finish& finish,
                                    const Place place) {
  Floats values[round_up(kMostSlidingPixels * kVectors, kBatch)];
  Parked parked{values, 0, place.columns, place.targets, place.shift};
  // Vectors past the last column are overwritten by the next pixel.
  const int64_t pitch = divide_up(place.columns, kLanes);
  for (int64_t row = 0; row < task.height; ++row) {
    slider.begin_row(task, row);
    for (Floats *pixel = values + parked.rows * pitch, *end = pixel + task.width * pitch; pixel != end;
         pixel += pitch) {
      slider.next_pixel(pixel);
    }
    parked.rows += task.width;
    if (parked.rows + task.width > kMostSlidingPixels || row + 1 == task.height) {
      finish_parked(parked, finish);
      parked.targets += parked.rows;
      parked.rows = 0;
    }
  }
}

template <int kWindow, int kVectors, bool kInHalves>
JITQUANT_KERNEL void slide_strip(const Product& product, const Sliding task, int64_t channel, int columns) {
  constexpr SquareWindow kShape = kSquareWindows[kWindow];
  Slider<kShape.taps, kShape.stride, kVectors, kInHalves> slider(product, task, channel);
  const Place place{task.targets, channel, columns};
  if (only_rounds(product.finish, columns)) {
    slide_to_levels<kVectors>(slider, task, product.finish, place);
  } else {
    slide_and_park<kVectors>(slider, task, product.finish, place);
  }
}

inline void slide_depthwise(const Product& product, const Sliding& task) {
  constexpr int kWidth = kTileVectors * kLanes;
  const int64_t channels = product.panels.channels;
  for (int64_t channel = 0; channel < channels; channel += kWidth) {
    const auto columns = static_cast<int>(channels - channel < kWidth ? channels - channel : kWidth);
    with_constant<std::extent_v<decltype(kSquareWindows)>>(task.window + 1, [&](auto window_number) {
      with_constant<kWidth / kPanel>(divide_up(columns, kPanel), [&](auto panels) {
        constexpr int kWindow = decltype(window_number)::value - 1;
        constexpr int kVectors = decltype(panels)::value * kPanel / kLanes;
        if (product.panels.is_pair_safe) {
          slide_strip<kWindow, kVectors, false>(product, task, channel, columns);
        } else {
          slide_strip<kWindow, kVectors, kSaturates>(product, task, channel, columns);
        }
      });
    });
  }
}

}  // namespace turbo::JITQUANT_SET
