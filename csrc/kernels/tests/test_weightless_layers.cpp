// Tests of the layers that have no weights.
#include <algorithm>
#include <numeric>

#include "layers/channel_shuffle.h"
#include "layers/elementwise.h"
#include "layers/pool_resize.h"
#include "tests/harness.h"

namespace turbo::tests {

namespace {

// The strides of a tensor whose axes are in any order in memory.
struct RandomLayout {
  Sizes strides;
  int64_t extent = 1;

  // With `may_have_gaps`, a stride may also skip elements or be zero.
  RandomLayout(Rng& rng, const Sizes& sizes, bool may_have_gaps) : strides(sizes.size()) {
    const auto rank = static_cast<int64_t>(sizes.size());
    const int64_t rotation = rng.one_in(2) ? 0 : rng.between(0, rank);
    for (int64_t index = rank - 1; index >= 0; --index) {
      const int64_t axis = (index + rotation) % rank;
      strides[axis] = extent * (may_have_gaps ? rng.pick({0, 1, 1, 1, 1, 2}) : 1);
      extent += (sizes[axis] - 1) * strides[axis];
    }
  }

  int64_t offset_of(int64_t index, const Sizes& sizes) const {
    int64_t offset = 0;
    for (size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis]) {
      offset += index % sizes[axis] * strides[axis];
    }
    return offset;
  }
};

Sizes random_sizes(Rng& rng) {
  Sizes sizes(rng.between(0, 4));
  std::generate(sizes.begin(), sizes.end(), [&] { return rng.between(1, 4); });
  if (!sizes.empty()) {
    sizes.back() = rng.one_in(12) ? 1100 : rng.channels();
  }
  return sizes;
}

void elementwise(Rng& rng) {
  const Sizes sizes = random_sizes(rng);
  const RandomLayout layouts[] = {
      {rng, sizes, true}, {rng, sizes, true}, {rng, sizes, true}, {rng, sizes, false}};
  const auto random_buffer = [&](const RandomLayout& layout) {
    return rng.buffer(layout.extent, rng.one_in(3));
  };
  const Buffer operands[] = {random_buffer(layouts[0]), random_buffer(layouts[1]), random_buffer(layouts[2])};
  Buffer y = random_buffer(layouts[3]);
  const bool multiplies = rng.one_in(2);
  const bool adds = rng.one_in(2);
  const Activation activation = rng.activation();
  const auto strided = [&](int index, bool is_used) {
    return is_used ? StridedInput{operands[index].input(), layouts[index].strides} : StridedInput{};
  };
  run_elementwise({sizes, strided(0, true), strided(1, multiplies), strided(2, adds), activation, y.output(),
                   layouts[3].strides});

  Doubles expected(layouts[3].extent);
  for (int64_t index = 0; index < layouts[3].extent; ++index) {
    const auto dequantized = [&](int operand) {
      return operands[operand].dequantized(layouts[operand].offset_of(index, sizes));
    };
    const double value = dequantized(0) * (multiplies ? dequantized(1) : 1) + (adds ? dequantized(2) : 0);
    expected[layouts[3].offset_of(index, sizes)] = activated(value, activation);
  }
  expect_close(y, expected);
}

void copies(Rng& rng) {
  const Sizes sizes = random_sizes(rng);
  const RandomLayout from(rng, sizes, true);
  const RandomLayout to(rng, sizes, false);
  const int64_t width = rng.pick({1, 2, 4, 8});
  const std::vector<uint8_t> src = rng.bytes(from.extent * width);
  std::vector<uint8_t> dst(to.extent * width);
  copy_elements(sizes, width, src.data(), from.strides, dst.data(), to.strides);
  for (int64_t index = 0; index < to.extent; ++index) {
    const uint8_t* element = &src[from.offset_of(index, sizes) * width];
    expect(std::equal(element, element + width, &dst[to.offset_of(index, sizes) * width]), "a copy");
  }
}

void planes_to_pixels(Rng& rng) {
  const int64_t planes = rng.between(1, 5);
  const int64_t pixels = 256 * rng.between(1, 3) + rng.between(-1, 6);
  const std::vector<uint8_t> src = rng.bytes(planes * pixels);
  std::vector<uint8_t> dst(src.size());
  copy_elements({planes, pixels}, 1, src.data(), {pixels, 1}, dst.data(), {1, planes});
  for (int64_t index = 0; index < planes * pixels; ++index) {
    expect(dst[index] == src[index % planes * pixels + index / planes], "a channel of a pixel");
  }
}

void shuffles(Rng& rng) {
  const int64_t pixels = rng.between(0, 9);
  const int64_t groups = rng.pick({1, 2, 2, 3});
  const int64_t channels = rng.channels();
  const int64_t width = groups * channels;
  const std::vector<uint8_t> x = rng.bytes(pixels * width);
  std::vector<uint8_t> y(x.size());
  shuffle_channels(x.data(), pixels, groups, channels, y.data());
  for (int64_t index = 0; index < pixels * width; ++index) {
    const int64_t column = index % width;
    expect(y[index] == x[index - column + column % groups * channels + column / groups],
           "the shuffled value");
  }
}

// For each output position, this holds the weight of each input position.
using WeightMatrix = std::vector<Doubles>;

struct AxisCase {
  int64_t input;
  InputWindows windows;
  WeightMatrix matrix;
};

AxisCase random_pool_axis(Rng& rng, bool may_dilate) {
  WindowAxis axis{1, 1, rng.pick({1, 2, 3, 3, 9}), rng.between(1, 3), 0, may_dilate ? rng.between(1, 2) : 1};
  axis.padding = rng.between(0, axis.taps / 2);
  axis.input = axis.dilated_size() + rng.between(0, 5);
  axis.output = (axis.input + 2 * axis.padding - axis.dilated_size()) / axis.stride + 1;
  const bool count_include_pad = rng.one_in(2);
  WeightMatrix matrix(axis.output, Doubles(axis.input));
  for (int64_t output = 0; output < axis.output; ++output) {
    Doubles& weights = matrix[output];
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t input = output * axis.stride + tap * axis.dilation - axis.padding;
      if (input >= 0 && input < axis.input) {
        weights[input] = 1;
      }
    }
    const double seen = std::accumulate(weights.begin(), weights.end(), 0.);
    for (double& weight : weights) {
      weight /= count_include_pad ? static_cast<double>(axis.taps) : seen;
    }
  }
  return {axis.input, pooling_windows(axis, count_include_pad), matrix};
}

AxisCase random_resize_axis(Rng& rng) {
  const int64_t input = rng.between(1, 6);
  const int64_t output = rng.between(2, 9);
  const bool align_corners = rng.one_in(2);
  WeightMatrix matrix(output, Doubles(input));
  for (int64_t index = 0; index < output * input; ++index) {
    const auto [position, src] = std::div(index, input);
    const auto ratio = [](int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); };
    const double centre = align_corners ? ratio(position * (input - 1), output - 1)
                                        : ratio((2 * position + 1) * input, 2 * output) - .5;
    const double distance = std::clamp(centre, 0., ratio(input - 1, 1)) - ratio(src, 1);
    matrix[position][src] = std::max(0., 1 - std::abs(distance));
  }
  return {input, linear_windows(input, output, std::nullopt, align_corners), matrix};
}

// Adds a weighted pixel to a result. For a max pool, it takes the maximum if the weight is not zero.
void accumulate_pixel(const Buffer& x, int64_t first, int64_t channels, double weight, bool is_maximum,
                      double* result) {
  for (int64_t channel = 0; weight != 0 && channel < channels; ++channel) {
    const double value = x.dequantized(first + channel);
    result[channel] = is_maximum ? std::max(result[channel], value) : result[channel] + weight * value;
  }
}

void check_pool_or_resize(Rng& rng, AxisCase (*random_axis)(Rng&), void (*compute)(const PoolResizeLayer&)) {
  const AxisCase depth = rng.one_in(8) ? random_axis(rng) : AxisCase{1, {{{0, 1, 1}}}, {{1}}};
  const AxisCase vertical = random_axis(rng);
  const AxisCase horizontal = random_axis(rng);
  const bool is_maximum = compute == run_max_pool;
  const int64_t batch = rng.pick({0, 1, 1, 1, 2});
  const int64_t channels = depth.input > 1 ? rng.between(1, 5) : rng.one_in(40) ? 530 : rng.channels();
  const int64_t inputs = depth.input * vertical.input * horizontal.input;
  const auto slices = static_cast<int64_t>(depth.matrix.size());
  const auto height = static_cast<int64_t>(vertical.matrix.size());
  const auto width = static_cast<int64_t>(horizontal.matrix.size());
  const int64_t outputs = slices * height * width;
  Buffer y = rng.buffer(batch * outputs * channels, rng.one_in(3));
  const Buffer x = rng.buffer(batch * inputs * channels, is_maximum && y.is_float);
  y.qparams = is_maximum || rng.one_in(2) ? x.qparams : y.qparams;
  const ImageView image{static_cast<const uint8_t*>(x.data()),
                        x.qparams,
                        batch,
                        vertical.input,
                        horizontal.input,
                        channels,
                        depth.input};
  compute({image, vertical.windows, horizontal.windows, y.output(), depth.windows});

  Doubles expected(batch * outputs * channels, is_maximum ? -1e3 : 0);
  for (int64_t pixel = 0; pixel < batch * outputs; ++pixel) {
    for (int64_t src = 0; src < inputs; ++src) {
      const auto [slice, row] = std::div(src / horizontal.input, vertical.input);
      const double weight = depth.matrix[pixel / width / height % slices][slice] *
                            vertical.matrix[pixel / width % height][row] *
                            horizontal.matrix[pixel % width][src % horizontal.input];
      const int64_t first = (pixel / outputs * inputs + src) * channels;
      accumulate_pixel(x, first, channels, weight, is_maximum, &expected[pixel * channels]);
    }
  }
  expect_close(y, expected);
}

void max_pools(Rng& rng) {
  check_pool_or_resize(rng, [](Rng& own) { return random_pool_axis(own, true); }, run_max_pool);
}

void avg_pools(Rng& rng) {
  const auto average = [](const PoolResizeLayer& layer) { run_avg_pool(layer, std::nullopt); };
  check_pool_or_resize(rng, [](Rng& own) { return random_pool_axis(own, false); }, average);
}

void resizes(Rng& rng) { check_pool_or_resize(rng, random_resize_axis, run_resize); }

const Test kTests[] = {
    {"elementwise", 1200, elementwise},
    {"copies", 300, copies},
    {"planes_to_pixels", 100, planes_to_pixels},
    {"shuffles", 90, shuffles},
    {"max_pools", 360, max_pools},
    {"avg_pools", 450, avg_pools},
    {"resizes", 300, resizes},
};

}  // namespace

}  // namespace turbo::tests
