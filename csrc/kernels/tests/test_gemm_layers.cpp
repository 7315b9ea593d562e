// Tests of the layers that have weights.
#include <bitset>

#include "layers/convolution.h"
#include "layers/dynamic_linear.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

WindowAxis random_axis(Rng& rng, int64_t taps, bool is_transposed, int64_t max_extra) {
  WindowAxis axis{1, 1, taps, rng.pick({1, 1, 1, 2, 2, 3}), 0, rng.pick({1, 1, 1, 2, 3}), is_transposed};
  const int64_t dilated_size = axis.dilated_size();
  // A padding as wide as the window leaves some windows entirely in the padding.
  axis.padding = rng.pick({0, dilated_size / 2, dilated_size / 2, dilated_size});
  const int64_t extra = rng.between(0, max_extra);
  if (is_transposed) {
    axis.input =
        1 + divide_up(std::max<int64_t>(0, 2 * axis.padding + 1 - dilated_size), axis.stride) + extra / 2;
    axis.output =
        (axis.input - 1) * axis.stride - 2 * axis.padding + dilated_size + rng.between(0, axis.stride - 1);
  } else {
    axis.input = std::max<int64_t>(1, dilated_size - 2 * axis.padding) + extra;
    axis.output = (axis.input + 2 * axis.padding - dilated_size) / axis.stride + 1;
  }
  return axis;
}

// Returns, for each output position and tap, the input position that it reads, or -1.
std::vector<int64_t> input_indices(const WindowAxis& axis) {
  std::vector<int64_t> indices(axis.output * axis.taps, -1);
  for (int64_t output = 0; output < axis.output; ++output) {
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t tap_offset = tap * axis.dilation - axis.padding;
      for (int64_t input = 0; input < axis.input; ++input) {
        if (axis.is_transposed ? output == input * axis.stride + tap_offset
                               : input == output * axis.stride + tap_offset) {
          indices[output * axis.taps + tap] = input;
        }
      }
    }
  }
  return indices;
}

void add_tap(const WeightShape& shape, const RandomWeights& weights, int64_t tap, const double* pixel,
             double* sums) {
  const int64_t taps = shape.taps();
  for (int64_t output = 0; output < shape.outputs; ++output) {
    const double* group = pixel + output / (shape.outputs / shape.groups) * shape.inputs;
    const double* filter = weights.filter(output);
    for (int64_t input = 0; input < shape.inputs; ++input) {
      sums[output] += group[input] * filter[input * taps + tap];
    }
  }
}

Doubles convolved(const ConvolutionLayer& layer, const RandomWeights& weights, const Doubles& x) {
  const WeightShape& shape = layer.weights.shape();
  const std::vector<int64_t> rows = input_indices(layer.vertical);
  const std::vector<int64_t> columns = input_indices(layer.horizontal);
  const std::vector<int64_t> slices = input_indices(layer.depth);
  Doubles sums(layer.output_pixels() * shape.outputs);
  for (int64_t pixel = 0; pixel < layer.output_pixels(); ++pixel) {
    const int64_t output_row = pixel / layer.horizontal.output;
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      const auto [slice_tap, row_tap] = std::div(tap / shape.width, layer.vertical.taps);
      const auto [image, output_slice] = std::div(output_row / layer.vertical.output, layer.depth.output);
      const int64_t slice = slices[output_slice * layer.depth.taps + slice_tap];
      const int64_t row = rows[output_row % layer.vertical.output * layer.vertical.taps + row_tap];
      const int64_t column = columns[pixel % layer.horizontal.output * shape.width + tap % shape.width];
      if (slice >= 0 && row >= 0 && column >= 0) {
        const int64_t input_pixel =
            ((image * layer.x.depth + slice) * layer.x.height + row) * layer.x.width + column;
        add_tap(shape, weights, tap, &x[input_pixel * layer.x.channels], &sums[pixel * shape.outputs]);
      }
    }
  }
  return sums;
}

// Returns the dequantized input after the gate. The factors are sevenths and the gate has the scale of `x`,
// so no product is a rounding tie.
Doubles gated_input(const Buffer& x, const ConvolutionLayer& layer) {
  Doubles values(x.quantized.size());
  const ImageView& image = layer.x;
  for (int64_t index = 0; index < image.pixels() * image.channels; ++index) {
    values[index] = x.dequantized(index);
    if (const float* factors = layer.gate.factors) {
      const int64_t batch = index / (image.image_pixels() * image.channels);
      const QParams qparams = layer.gate.qparams;
      const double unrounded =
          values[index] * factors[batch * image.channels + index % image.channels] / qparams.scale;
      values[index] =
          (std::clamp(std::round(unrounded) + qparams.zero_point, 0., 255.) - qparams.zero_point) *
          qparams.scale;
    }
  }
  return values;
}

void expect_means(const ChannelSums& sums, const ImageView& image, const Buffer& y) {
  const int64_t pixels = image.image_pixels();
  Doubles expected(image.batch * image.channels);
  for (int64_t index = 0; index < image.pixels() * image.channels; ++index) {
    const int64_t batch = index / (pixels * image.channels);
    expected[batch * image.channels + index % image.channels] +=
        y.dequantized(index) / static_cast<double>(pixels);
  }
  Buffer means{std::vector<float>(expected.size()), {}, true, {}};
  sums.write_means(means.floats.data());
  expect_close(means, expected);
}

void check_convolution(Rng& rng, const WeightShape& shape, const WindowAxis& vertical,
                       const WindowAxis& horizontal, bool is_gated = false, const WindowAxis& depth = {}) {
  const RandomWeights weights(rng, shape);
  const int64_t batch = rng.pick({0, 1, 1, 1, 1, 1, 2, 3});
  const int64_t channels = shape.groups * shape.inputs;
  const int64_t count = batch * depth.output * vertical.output * horizontal.output * shape.outputs;
  const Buffer x = rng.buffer(batch * depth.input * vertical.input * horizontal.input * channels, false);
  const Buffer residual = rng.buffer(count, rng.one_in(3));
  Buffer y = rng.buffer(count, rng.one_in(3));
  const PostOps post_ops{rng.activation(), y.output(), rng.one_in(2) ? residual.input() : InputView{},
                         rng.one_in(2)};
  const ImageView image{x.quantized.data(), x.qparams, batch,      vertical.input,
                        horizontal.input,   channels,  depth.input};
  ConvolutionLayer layer{image, vertical, horizontal, weights.view(), post_ops, {}, nullptr, depth};

  std::vector<float> factors(batch * channels);
  if (is_gated) {
    std::generate(factors.begin(), factors.end(), [&] { return static_cast<float>(rng.between(0, 9)) / 7; });
    layer.gate = {factors.data(), {x.qparams.scale, static_cast<int>(rng.between(0, 255))}};
  }
  const ImageView result{y.quantized.data(), y.qparams,     batch,       vertical.output,
                         horizontal.output,  shape.outputs, depth.output};
  ChannelSums sums(result);
  layer.sums = !y.is_float && rng.one_in(2) ? &sums : nullptr;
  convolve(layer);

  Doubles expected = convolved(layer, weights, gated_input(x, layer));
  for (int64_t index = 0; index < count; ++index) {
    const double value = expected[index] + weights.bias(index % shape.outputs);
    const double other = post_ops.residual.data == nullptr ? 0 : residual.dequantized(index);
    expected[index] = post_ops.residual_last ? activated(value, post_ops.activation) + other
                                             : activated(value + other, post_ops.activation);
  }
  expect_close(y, expected);
  if (layer.sums != nullptr) {
    expect_means(sums, result, y);
  }
}

void check_windows(Rng& rng, int64_t groups, int64_t inputs, int64_t outputs, int64_t max_extra) {
  const bool is_transposed = rng.one_in(4);
  const int64_t width = rng.pick({1, 2, 3, 3, 3, 5});
  const WindowAxis horizontal = random_axis(rng, width, is_transposed, max_extra);
  const bool is_sequence = rng.one_in(4);
  const WindowAxis vertical =
      is_sequence ? WindowAxis{} : random_axis(rng, rng.pick({1, 2, width, width}), is_transposed, 4);
  const WeightShape shape{8, groups * outputs, inputs, groups, is_sequence ? 1 : 2, 0, vertical.taps, width};
  check_convolution(rng, shape, vertical, horizontal);
}

void dense(Rng& rng) {
  const int64_t inputs = rng.pick({1, 3, 3, 4, 8, 9, 20});
  check_windows(rng, 1, inputs, rng.channels(), 8);
}

void grouped(Rng& rng) {
  const int64_t groups = rng.between(2, 3);
  const int64_t inputs = rng.pick({1, 2, 3, 4, 8});
  check_windows(rng, groups, inputs, rng.pick({1, 4, 15, 16, 17, 33}), 6);
}

void depthwise(Rng& rng) {
  const int64_t groups = rng.channels();
  const int64_t multiplier = rng.pick({1, 1, 1, 1, 2, 3});
  check_windows(rng, groups, 1, multiplier, rng.one_in(10) ? 100 : 10);
}

void volumes(Rng& rng) {
  const bool is_transposed = rng.one_in(4);
  const WindowAxis depth = random_axis(rng, rng.between(1, 3), is_transposed, 2);
  const WindowAxis vertical = random_axis(rng, rng.between(1, 3), is_transposed, 2);
  const WindowAxis horizontal = random_axis(rng, rng.between(1, 3), is_transposed, 2);
  const int64_t groups = rng.pick({1, 1, 2, 17});
  const int64_t inputs = groups > 2 ? 1 : rng.pick({1, 3, 4});
  const int64_t outputs = groups * (groups > 2 ? 1 : rng.pick({1, 5, 17}));
  const WeightShape shape{8,
                          outputs,
                          inputs,
                          groups,
                          3,
                          static_cast<int32_t>(depth.taps),
                          depth.taps * vertical.taps,
                          horizontal.taps};
  check_convolution(rng, shape, vertical, horizontal, false, depth);
}

void sliding_depthwise(Rng& rng) {
  const auto [taps, stride] = kSquareWindows[rng.between(0, std::size(kSquareWindows) - 1)];
  WindowAxis horizontal{1, 1, taps, stride, rng.pick({0, taps / 2, taps / 2, taps})};
  horizontal.input =
      std::max<int64_t>(1, taps - 2 * horizontal.padding) + rng.between(0, rng.one_in(10) ? 130 : 8);
  horizontal.output = (horizontal.input + 2 * horizontal.padding - taps) / stride + 1;
  const WindowAxis vertical = random_axis(rng, taps, false, horizontal.input < 4 ? 20 : 3);
  const int64_t groups = horizontal.input > 20 ? rng.between(2, 20) : rng.channels();
  check_convolution(rng, {8, groups, 1, groups, 2, 0, taps, taps}, vertical, horizontal);
}

void pointwise(Rng& rng) {
  const WeightShape shape{8, rng.channels(), rng.channels(), 1, 2};
  const int64_t height = rng.between(1, 3);
  const int64_t width = rng.between(1, rng.one_in(10) ? 100 : 9);
  check_convolution(rng, shape, {height, height}, {width, width}, rng.one_in(3));
}

// AMX takes these rows in several steps and blocks, with K groups and rows left over.
void long_rows(Rng& rng) {
  const int64_t taps = rng.pick({1, 1, 3});
  const int64_t inputs = rng.pick({64, 68, 100, 128, 132, 148, 200, 260}) / (taps == 1 ? 1 : 2);
  const int64_t height = rng.between(1, 3);
  const int64_t width = rng.pick({2, 5, 8, 11, 16, 17, 24, 33});
  const WeightShape shape{8, rng.channels(), inputs, 1, 2, 0, taps, taps};
  check_convolution(rng, shape, {height, height, taps, 1, taps / 2}, {width, width, taps, 1, taps / 2});
}

void longest_filters(Rng& rng) {
  const WeightShape shape{8, 1, kMaxFilterSize};
  const int value = static_cast<int>(rng.pick({0, 255}));
  const std::vector<int8_t> quantized(shape.inputs,
                                      static_cast<int8_t>(rng.pick({-128, -65, -64, 64, 65, 127})));
  const float scale = 1;
  const float bias = 0;
  std::vector<uint8_t> packed(shape.packed_bytes());
  pack(shape, UnpackedWeights8<ConstPointer>{quantized.data(), &scale, &bias}, packed.data());
  const std::vector<uint8_t> x(shape.inputs, static_cast<uint8_t>(value));
  const ImageView image{x.data(), {1, 255 - value}, 1, 1, 1, shape.inputs};
  Buffer y = rng.buffer(1, true);
  convolve({image, {}, {}, {packed.data(), shape.packed_bytes()}, {{}, y.output(), {}}, {}});
  const auto sum = static_cast<double>(shape.inputs * (2 * value - 255) * quantized[0]);
  expect(y.floats[0] == static_cast<float>(sum), "the exact sum");
}

Doubles rotated(const Doubles& row) {
  Doubles result(row.size());
  for (size_t first = 0, size = kHadamardBlock; first < row.size(); first += size) {
    while (first + size > row.size()) {
      size /= 2;
    }
    for (size_t pair = 0; pair < size * size; ++pair) {
      const double sign = std::bitset<8>(pair / size & pair % size).count() % 2 == 0 ? 1 : -1;
      result[first + pair / size] += sign * row[first + pair % size] / std::sqrt(size);
    }
  }
  return result;
}

void scale_by_factors(const RowTransform& transform, Doubles& row) {
  for (int64_t feature = 0; transform.factors != nullptr && feature < transform.features; ++feature) {
    row[feature] *= transform.factors[feature];
  }
}

// Writes a random row to `x`, and returns it transformed, quantized and dequantized. How a near tie rounds
// depends on the order of float sums, so a row that has one is replaced.
Doubles random_row(Rng& rng, const RowTransform& transform, float* x) {
  const std::vector<float> input = rng.floats(transform.features);
  std::copy(input.begin(), input.end(), x);
  Doubles row(input.begin(), input.end());
  scale_by_factors(transform, row);
  row = transform.is_rotated ? rotated(row) : row;
  double scale = 0;
  for (const double value : row) {
    scale = std::max(scale, std::abs(value) / 127);
  }
  for (double& value : row) {
    if (std::abs(std::remainder(value / scale, 1)) > .4998) {
      return random_row(rng, transform, x);
    }
    value = std::round(value / scale) * scale;
  }
  return row;
}

void dynamic_linear(Rng& rng) {
  const WeightShape shape{rng.pick({4, 8}), rng.channels(), rng.one_in(5) ? 255 : rng.channels()};
  const RandomWeights weights(rng, shape);
  const std::vector<float> factors = rng.floats(shape.inputs);
  const RowTransform transform{rng.one_in(2) ? factors.data() : nullptr, rng.one_in(2), shape.inputs};
  const bool is_gated = DynamicLinearLayer::can_fuse_gate(shape) && !rng.one_in(3);
  const int64_t outputs = shape.outputs / (is_gated ? 2 : 1);
  const int64_t rows = rng.one_in(40) ? 140 : rng.pick({0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 13});
  const Activation activation = rng.activation();
  const std::vector<float> residual = rng.floats(rng.one_in(2) ? rows * outputs : 0);

  std::vector<float> x(rows * shape.inputs);
  Doubles expected;
  for (int64_t index = 0; index < rows; ++index) {
    const Doubles row = random_row(rng, transform, &x[index * shape.inputs]);
    Doubles sums(shape.outputs);
    add_tap(shape, weights, 0, row.data(), sums.data());
    for (int64_t output = 0; output < outputs; ++output) {
      const double gate = is_gated ? sums[outputs + output] + weights.bias(outputs + output) : 1;
      const double other = residual.empty() ? 0 : residual[expected.size()];
      expected.push_back(activated(sums[output] + weights.bias(output), activation) * gate + other);
    }
  }
  Buffer y = rng.buffer(rows * outputs, true);
  run_dynamic_linear({x.data(), rows, transform, weights.view(), activation, is_gated,
                      residual.empty() ? nullptr : residual.data(), y.floats.data()});
  expect_close(y, expected);
}

void embedding(Rng& rng) {
  const WeightShape shape{rng.pick({4, 8}), rng.channels(), rng.channels()};
  const RandomWeights weights(rng, shape);
  const std::vector<float> factors = rng.floats(shape.inputs);
  const RowTransform transform{rng.one_in(2) ? factors.data() : nullptr, rng.one_in(2), shape.inputs};
  const int64_t count = rng.pick({0, 1, 2, 3, 40});
  std::vector<int64_t> indices(count);
  Doubles expected;
  for (int64_t& index : indices) {
    index = rng.between(0, shape.outputs - 1);
    Doubles row(weights.filter(index), weights.filter(index) + shape.inputs);
    row = transform.is_rotated ? rotated(row) : row;
    scale_by_factors(transform, row);
    expected.insert(expected.end(), row.begin(), row.end());
  }
  Buffer y = rng.buffer(count * shape.inputs, true);
  run_embedding(weights.view(), transform, indices.data(), count, y.floats.data());
  expect_close(y, expected);
}

const Test kTests[] = {
    {"dense", 600, dense},
    {"grouped", 300, grouped},
    {"depthwise", 500, depthwise},
    {"volumes", 120, volumes},
    {"sliding_depthwise", 400, sliding_depthwise},
    {"pointwise", 750, pointwise},
    {"long_rows", 60, long_rows},
    {"longest_filters", 120, longest_filters},
    {"dynamic_linear", 750, dynamic_linear},
    {"embedding", 240, embedding},
};

}  // namespace

}  // namespace turbo::tests
