#include "layers/pool_resize.h"

#include "layers/channel_sums.h"
#include "layers/isa.h"

namespace turbo {

namespace {

// A larger window is summed in integers, because a sum in floats would lose precision.
constexpr int64_t kMaxFloatSumPixels = 64;
constexpr int64_t kMaxPixelsPerCall = int64_t{1} << 20;

struct InputBox {
  InputWindow depth;
  InputWindow vertical;
  InputWindow horizontal;

  // Calls `visit(z, y, x)` with the indices in the three windows, in the order of the pixels in memory.
  template <class Visit>
  void for_each_pixel(const Visit& visit) const {
    for (int64_t z = 0; z < depth.positions.count; ++z) {
      for (int64_t y = 0; y < vertical.positions.count; ++y) {
        for (int64_t x = 0; x < horizontal.positions.count; ++x) {
          visit(z, y, x);
        }
      }
    }
  }
};

// Calls `visit(pixels, box, output_offset)` for each output pixel, on several threads.
template <class Visit>
void for_each_window(const PoolResizeLayer& layer, const Visit& visit) {
  const ImageView x = layer.x;
  const auto depth = static_cast<int64_t>(layer.depth.size());
  const auto height = static_cast<int64_t>(layer.vertical.size());
  const auto width = static_cast<int64_t>(layer.horizontal.size());
  const int64_t outputs = x.batch * depth * height * width;
  if (outputs == 0 || x.channels == 0) {
    return;
  }
  parallel_run((x.pixels() + outputs) * (x.channels + 32) / 8, [&](Shard shard) {
    std::vector<int64_t> offsets;
    const Range range = shard.range_of(outputs);
    for (int64_t row = range.begin / width; row * width < range.end; ++row) {
      InputBox box{layer.depth[row / height % depth], layer.vertical[row % height], {}};
      const uint8_t* image = x.data + row / height / depth * x.image_pixels() * x.channels;
      StridedRange listed{0, -1, 0};
      for (int64_t pixel = std::max(range.begin, row * width); pixel < std::min(range.end, (row + 1) * width);
           ++pixel) {
        box.horizontal = layer.horizontal[pixel - row * width];
        const StridedRange columns = box.horizontal.positions;
        // Most windows of a row differ only in where they start, so they share their offsets.
        if (columns.count != listed.count || columns.step != listed.step) {
          listed = columns;
          offsets.clear();
          box.for_each_pixel([&](int64_t z, int64_t y, int64_t column) {
            const int64_t input_row = box.depth.positions[z] * x.height + box.vertical.positions[y];
            offsets.push_back((input_row * x.width + column * columns.step) * x.channels);
          });
        }
        const auto count = static_cast<int64_t>(offsets.size());
        visit(PixelList{image + columns.first * x.channels, offsets.data(), count, x.channels}, box,
              pixel * x.channels);
      }
    }
  });
}

void average_exactly(const PixelList& pixels, int64_t divisor, const QParams& qparams,
                     const Epilogue& epilogue, int64_t output_offset) {
  std::vector<int64_t> sums(pixels.channels);
  for (int64_t first = 0; first < pixels.count; first += kMaxPixelsPerCall) {
    const int64_t count = std::min(kMaxPixelsPerCall, pixels.count - first);
    kernels().sum_pixels({pixels.image, pixels.offsets + first, count, pixels.channels}, sums.data());
  }
  std::vector<float> means(pixels.channels);
  std::transform(sums.begin(), sums.end(), means.begin(),
                 [&](int64_t sum) { return mean_of(sum, pixels.count, divisor, qparams); });
  kernels().elementwise({{means.data(), true}, {}, {}, 1, pixels.channels, output_offset, 0}, epilogue);
}

// This uses float32 as torch does, so that a coordinate near a pixel boundary falls on the same side.
float coordinate_scale(int64_t input, int64_t output, std::optional<double> factor) {
  return factor ? static_cast<float>(1 / *factor) : static_cast<float>(input) / static_cast<float>(output);
}

}  // namespace

InputWindows pooling_windows(const WindowAxis& axis, bool count_include_pad) {
  InputWindows windows(axis.output);
  for (const OutputSegment& segment : segments_of(axis)) {
    for (int64_t index = 0; index < segment.outputs.count; ++index) {
      const int64_t output = segment.outputs[index];
      // A window that `ceil_mode` adds does not count the positions beyond the padding.
      const int64_t padded = std::min(axis.taps, axis.input + 2 * axis.padding - output * axis.stride);
      windows[output] = {{segment.inputs[index], segment.taps.count, axis.dilation},
                         count_include_pad ? padded : segment.taps.count};
    }
  }
  return windows;
}

InputWindows adaptive_windows(int64_t input, int64_t output) {
  InputWindows windows;
  for (int64_t position = 0; position < output; ++position) {
    const int64_t first = position * input / output;
    const int64_t count = divide_up((position + 1) * input, output) - first;
    windows.push_back({{first, count, 1}, count});
  }
  return windows;
}

InputWindows nearest_windows(int64_t input, int64_t output, std::optional<double> factor) {
  const float step = coordinate_scale(input, output, factor);
  InputWindows windows;
  for (int64_t position = 0; position < output; ++position) {
    const auto coordinate = static_cast<int64_t>(static_cast<float>(position) * step);
    windows.push_back({{std::min(coordinate, input - 1), 1, 1}});
  }
  return windows;
}

InputWindows linear_windows(int64_t input, int64_t output, std::optional<double> factor, bool align_corners) {
  if (input == output) {
    return nearest_windows(input, output, std::nullopt);
  }
  const float step = align_corners
                         ? coordinate_scale(input - 1, std::max<int64_t>(output - 1, 1), std::nullopt)
                         : coordinate_scale(input, output, factor);
  const float centre = align_corners ? 0 : .5F;
  InputWindows windows;
  for (int64_t position = 0; position < output; ++position) {
    const float coordinate = std::max(0.F, step * (static_cast<float>(position) + centre) - centre);
    const int64_t first = std::min(static_cast<int64_t>(coordinate), input - 1);
    const float fraction = first == input - 1 ? 0 : coordinate - static_cast<float>(first);
    windows.push_back({{first, fraction == 0 ? 1 : 2, 1}, 1, fraction});
  }
  return windows;
}

void run_max_pool(const PoolResizeLayer& given) {
  PoolResizeLayer layer = given;
  layer.x.channels *= layer.y.is_float ? int64_t{sizeof(float)} : 1;
  const auto max_pixels = layer.y.is_float ? kernels().max_float_pixels : kernels().max_pixels;
  for_each_window(layer, [&](const PixelList& pixels, const InputBox&, int64_t output_offset) {
    max_pixels(pixels, static_cast<uint8_t*>(layer.y.data) + output_offset);
  });
}

void run_avg_pool(const PoolResizeLayer& layer, std::optional<int64_t> divisor) {
  const QParams qparams = layer.x.qparams;
  const Epilogue epilogue = make_epilogue({}, layer.y);
  for_each_window(layer, [&](const PixelList& pixels, const InputBox& box, int64_t output_offset) {
    const int64_t window_divisor =
        divisor.value_or(box.depth.divisor * box.vertical.divisor * box.horizontal.divisor);
    if (pixels.count > kMaxFloatSumPixels || pixels.count == 0) {
      return average_exactly(pixels, window_divisor, qparams, epilogue, output_offset);
    }
    float weights[kMaxFloatSumPixels];
    std::fill_n(weights, pixels.count, qparams.scale / static_cast<float>(window_divisor));
    kernels().weighted_sum_pixels(pixels, weights, qparams.zero_point, epilogue, output_offset);
  });
}

void run_resize(const PoolResizeLayer& layer) {
  const QParams qparams = layer.x.qparams;
  const Epilogue epilogue = make_epilogue({}, layer.y);
  const bool keeps_qparams = !layer.y.is_float && layer.y.qparams == qparams;
  for_each_window(layer, [&](const PixelList& pixels, const InputBox& box, int64_t output_offset) {
    if (pixels.count == 1 && keeps_qparams) {
      std::copy_n(pixels.image + *pixels.offsets, pixels.channels,
                  static_cast<uint8_t*>(layer.y.data) + output_offset);
      return;
    }
    float weights[8];
    float* weight = weights;
    box.for_each_pixel([&](int64_t z, int64_t y, int64_t x) {
      *weight++ = qparams.scale * box.depth.weight(z) * box.vertical.weight(y) * box.horizontal.weight(x);
    });
    kernels().weighted_sum_pixels(pixels, weights, qparams.zero_point, epilogue, output_offset);
  });
}

}  // namespace turbo
