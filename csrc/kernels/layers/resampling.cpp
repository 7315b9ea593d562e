#include "layers/resampling.h"

#include "layers/instruction_sets.h"
#include "layers/means.h"

namespace turbo {

namespace {

// Beyond this, adding in floats would lose precision.
constexpr int64_t kMostBlended = 64;
constexpr int64_t kMostAddedAtOnce = int64_t{1} << 20;

// Calls `visit(pixels, down, across, target)` for each output pixel, on several threads.
template <class Visit>
void for_each_window(const Resampling& task, const Visit& visit) {
  const Image x = task.x;
  const auto height = static_cast<int64_t>(task.down.size());
  const auto width = static_cast<int64_t>(task.across.size());
  const int64_t outputs = x.batch * height * width;
  if (outputs == 0 || x.channels == 0) {
    return;
  }
  in_parallel((x.pixels() + outputs) * (x.channels + 32) / 8, [&](Share share) {
    std::vector<int64_t> offsets;
    const Range own = share.of(outputs);
    for (int64_t row = own.begin / width; row * width < own.end; ++row) {
      const Reach down = task.down[row % height];
      const uint8_t* image = x.levels + row / height * x.height * x.width * x.channels;
      for (int64_t pixel = std::max(own.begin, row * width); pixel < std::min(own.end, (row + 1) * width);
           ++pixel) {
        const Reach across = task.across[pixel - row * width];
        const int64_t count = down.positions.count * across.positions.count;
        offsets.resize(std::max<size_t>(offsets.size(), count));
        int64_t* offset = offsets.data();
        for (int64_t y = 0; y < down.positions.count; ++y) {
          for (int64_t column = 0; column < across.positions.count; ++column) {
            *offset++ = (down.positions[y] * x.width + across.positions[column]) * x.channels;
          }
        }
        visit(Pixels{image, offsets.data(), count, x.channels}, down, across, pixel * x.channels);
      }
    }
  });
}

void average_exactly(const Pixels& pixels, int64_t divisor, const Grid& grid, const Finish& finish,
                     int64_t target) {
  std::vector<int64_t> sums(pixels.channels);
  for (int64_t first = 0; first < pixels.count; first += kMostAddedAtOnce) {
    const int64_t count = std::min(kMostAddedAtOnce, pixels.count - first);
    kernels().add_up({pixels.image, pixels.offsets + first, count, pixels.channels}, sums.data());
  }
  std::vector<float> means(pixels.channels);
  std::transform(sums.begin(), sums.end(), means.begin(),
                 [&](int64_t sum) { return mean_of(sum, pixels.count, divisor, grid); });
  kernels().combine({{means.data(), true}, {}, {}, 1, pixels.channels, target, 0}, finish);
}

// In float32, as torch has it, so that a position near a boundary falls on the same side.
float source_step(int64_t input, int64_t output, std::optional<double> factor) {
  return factor ? static_cast<float>(1 / *factor) : static_cast<float>(input) / static_cast<float>(output);
}

}  // namespace

Reaches pooling_reaches(const Axis& axis, bool counts_padding) {
  Reaches reaches(axis.output);
  for (const Segment& segment : segments_of(axis)) {
    for (int64_t index = 0; index < segment.outputs.count; ++index) {
      const int64_t output = segment.outputs[index];
      // A window that was let in by rounding up does not count what lies beyond the padding.
      const int64_t padded = std::min(axis.taps, axis.input + 2 * axis.padding - output * axis.stride);
      reaches[output] = {{segment.sources[index], segment.taps.count, axis.dilation},
                         counts_padding ? padded : segment.taps.count};
    }
  }
  return reaches;
}

Reaches adaptive_reaches(int64_t input, int64_t output) {
  Reaches reaches;
  for (int64_t position = 0; position < output; ++position) {
    const int64_t first = position * input / output;
    const int64_t count = divide_up((position + 1) * input, output) - first;
    reaches.push_back({{first, count, 1}, count});
  }
  return reaches;
}

Reaches nearest_reaches(int64_t input, int64_t output, std::optional<double> factor) {
  const float step = source_step(input, output, factor);
  Reaches reaches;
  for (int64_t position = 0; position < output; ++position) {
    const auto source = static_cast<int64_t>(static_cast<float>(position) * step);
    reaches.push_back({{std::min(source, input - 1), 1, 1}});
  }
  return reaches;
}

Reaches linear_reaches(int64_t input, int64_t output, std::optional<double> factor, bool aligns_corners) {
  if (input == output) {
    return nearest_reaches(input, output, std::nullopt);
  }
  const float step = aligns_corners ? source_step(input - 1, std::max<int64_t>(output - 1, 1), std::nullopt)
                                    : source_step(input, output, factor);
  const float centre = aligns_corners ? 0 : .5F;
  Reaches reaches;
  for (int64_t position = 0; position < output; ++position) {
    const float source = std::max(0.F, step * (static_cast<float>(position) + centre) - centre);
    const int64_t first = std::min(static_cast<int64_t>(source), input - 1);
    const float fraction = first == input - 1 ? 0 : source - static_cast<float>(first);
    reaches.push_back({{first, fraction == 0 ? 1 : 2, 1}, 1, fraction});
  }
  return reaches;
}

void pool_maxima(const Resampling& task) {
  const auto maximum_of = kernels().maximum_of;
  for_each_window(task, [&](const Pixels& pixels, const Reach&, const Reach&, int64_t target) {
    maximum_of(pixels, static_cast<uint8_t*>(task.y.data) + target);
  });
}

void pool_averages(const Resampling& task, std::optional<int64_t> divisor) {
  const Grid grid = task.x.grid;
  const Finish finish = finish_of({}, task.y);
  for_each_window(task, [&](const Pixels& pixels, const Reach& down, const Reach& across, int64_t target) {
    const int64_t own_divisor = divisor.value_or(down.divisor * across.divisor);
    if (pixels.count > kMostBlended || pixels.count == 0) {
      return average_exactly(pixels, own_divisor, grid, finish, target);
    }
    float weights[kMostBlended];
    std::fill_n(weights, pixels.count, grid.scale / static_cast<float>(own_divisor));
    kernels().blend(pixels, weights, grid.zero_point, finish, target);
  });
}

void resize(const Resampling& task) {
  const Grid grid = task.x.grid;
  const Finish finish = finish_of({}, task.y);
  const bool keeps_grid = !task.y.is_float && task.y.grid == grid;
  for_each_window(task, [&](const Pixels& pixels, const Reach& down, const Reach& across, int64_t target) {
    if (pixels.count == 1 && keeps_grid) {
      std::copy_n(pixels.image + *pixels.offsets, pixels.channels,
                  static_cast<uint8_t*>(task.y.data) + target);
      return;
    }
    float weights[4];
    float* weight = weights;
    for (int64_t y = 0; y < down.positions.count; ++y) {
      for (int64_t x = 0; x < across.positions.count; ++x) {
        *weight++ = grid.scale * down.weight(y) * across.weight(x);
      }
    }
    kernels().blend(pixels, weights, grid.zero_point, finish, target);
  });
}

}  // namespace turbo
