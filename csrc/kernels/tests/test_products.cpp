// The layers that have weights.
#include <bitset>

#include "layers/convolution.h"
#include "layers/dynamic_linear.h"
#include "tests/drawn_weights.h"

namespace turbo::tests {

namespace {

Axis draw_axis(Trial& trial, int64_t taps, bool is_transposed, int64_t most_extra) {
  Axis axis{1, 1, taps, trial.pick({1, 1, 1, 2, 2, 3}), 0, trial.pick({1, 1, 1, 2, 3}), is_transposed};
  const int64_t span = axis.span();
  // A padding of a whole span leaves windows that see nothing else.
  axis.padding = trial.pick({0, span / 2, span / 2, span});
  const int64_t extra = trial.between(0, most_extra);
  if (is_transposed) {
    axis.input = 1 + divide_up(std::max<int64_t>(0, 2 * axis.padding + 1 - span), axis.stride) + extra / 2;
    axis.output =
        (axis.input - 1) * axis.stride - 2 * axis.padding + span + trial.between(0, axis.stride - 1);
  } else {
    axis.input = std::max<int64_t>(1, span - 2 * axis.padding) + extra;
    axis.output = (axis.input + 2 * axis.padding - span) / axis.stride + 1;
  }
  return axis;
}

// For each output position and then each tap, the input position that it reads, or -1.
std::vector<int64_t> sources_of(const Axis& axis) {
  std::vector<int64_t> sources(axis.output * axis.taps, -1);
  for (int64_t output = 0; output < axis.output; ++output) {
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t reach = tap * axis.dilation - axis.padding;
      for (int64_t input = 0; input < axis.input; ++input) {
        if (axis.is_transposed ? output == input * axis.stride + reach
                               : input == output * axis.stride + reach) {
          sources[output * axis.taps + tap] = input;
        }
      }
    }
  }
  return sources;
}

void add_tap(const WeightShape& shape, const DrawnWeights& weights, int64_t tap, const double* pixel,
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

Reals convolved(const Convolution& layer, const DrawnWeights& weights, const Reals& x) {
  const WeightShape& shape = layer.weights.shape();
  const std::vector<int64_t> rows = sources_of(layer.down);
  const std::vector<int64_t> columns = sources_of(layer.across);
  Reals sums(layer.output_pixels() * shape.outputs);
  for (int64_t pixel = 0; pixel < layer.output_pixels(); ++pixel) {
    const int64_t line = pixel / layer.across.output;
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      const int64_t row = rows[line % layer.down.output * shape.height + tap / shape.width];
      const int64_t column = columns[pixel % layer.across.output * shape.width + tap % shape.width];
      if (row >= 0 && column >= 0) {
        const int64_t source = (line / layer.down.output * layer.x.height + row) * layer.x.width + column;
        add_tap(shape, weights, tap, &x[source * layer.x.channels], &sums[pixel * shape.outputs]);
      }
    }
  }
  return sums;
}

// What the layer reads. Factors are sevenths, and the gate has the scale of `x`, so no product is a tie.
Reals gated_reals(const Buffer& x, const Convolution& layer) {
  Reals reals(x.levels.size());
  const Image& image = layer.x;
  for (int64_t index = 0; index < image.pixels() * image.channels; ++index) {
    reals[index] = x.real(index);
    if (const float* factors = layer.gate.factors) {
      const int64_t batch = index / (image.height * image.width * image.channels);
      const Grid grid = layer.gate.grid;
      const double steps =
          reals[index] * factors[batch * image.channels + index % image.channels] / grid.scale;
      reals[index] =
          (std::clamp(std::round(steps) + grid.zero_point, 0., 255.) - grid.zero_point) * grid.scale;
    }
  }
  return reals;
}

void expect_means(const ChannelSums& sums, const Image& image, const Buffer& y) {
  const int64_t pixels = image.height * image.width;
  Reals expected(image.batch * image.channels);
  for (int64_t index = 0; index < image.pixels() * image.channels; ++index) {
    const int64_t batch = index / (pixels * image.channels);
    expected[batch * image.channels + index % image.channels] += y.real(index) / static_cast<double>(pixels);
  }
  Buffer means{std::vector<float>(expected.size()), {}, true, {}};
  sums.write_means(means.floats.data());
  expect_close(means, expected);
}

void check_convolution(Trial& trial, const WeightShape& shape, const Axis& down, const Axis& across,
                       bool is_gated = false) {
  const DrawnWeights weights(trial, shape);
  const int64_t batch = trial.pick({0, 1, 1, 1, 1, 1, 2, 3});
  const int64_t channels = shape.groups * shape.inputs;
  const int64_t count = batch * down.output * across.output * shape.outputs;
  const Buffer x = trial.buffer(batch * down.input * across.input * channels, false);
  const Buffer residual = trial.buffer(count, trial.one_in(3));
  Buffer y = trial.buffer(count, trial.one_in(3));
  const Tail tail{trial.activation(), y.output(), trial.one_in(2) ? residual.input() : Input{},
                  trial.one_in(2)};
  const Image image{x.levels.data(), x.grid, batch, down.input, across.input, channels};
  Convolution layer{image, down, across, weights.view(), tail, {}};

  std::vector<float> factors(batch * channels);
  if (is_gated) {
    std::generate(factors.begin(), factors.end(),
                  [&] { return static_cast<float>(trial.between(0, 9)) / 7; });
    layer.gate = {factors.data(), {x.grid.scale, static_cast<int>(trial.between(0, 255))}};
  }
  const Image result{y.levels.data(), y.grid, batch, down.output, across.output, shape.outputs};
  ChannelSums sums(result);
  layer.sums = !y.is_float && trial.one_in(2) ? &sums : nullptr;
  convolve(layer);

  Reals expected = convolved(layer, weights, gated_reals(x, layer));
  for (int64_t index = 0; index < count; ++index) {
    const double value = expected[index] + weights.bias(index % shape.outputs);
    const double other = tail.residual.data == nullptr ? 0 : residual.real(index);
    expected[index] = tail.residual_last ? activated(value, tail.activation) + other
                                         : activated(value + other, tail.activation);
  }
  expect_close(y, expected);
  if (layer.sums != nullptr) {
    expect_means(sums, result, y);
  }
}

void check_windows(Trial& trial, int64_t groups, int64_t inputs, int64_t outputs, int64_t most_extra) {
  const bool is_transposed = trial.one_in(4);
  const int64_t width = trial.pick({1, 2, 3, 3, 3, 5});
  const Axis across = draw_axis(trial, width, is_transposed, most_extra);
  const bool is_sequence = trial.one_in(4);
  const Axis down =
      is_sequence ? Axis{} : draw_axis(trial, trial.pick({1, 2, width, width}), is_transposed, 4);
  const WeightShape shape{8, groups * outputs, inputs, groups, is_sequence ? 1 : 2, down.taps, width};
  check_convolution(trial, shape, down, across);
}

void dense(Trial& trial) {
  const int64_t inputs = trial.pick({1, 3, 3, 4, 8, 9, 20});
  check_windows(trial, 1, inputs, trial.channels(), 8);
}

void grouped(Trial& trial) {
  const int64_t groups = trial.between(2, 3);
  const int64_t inputs = trial.pick({1, 2, 3, 4, 8});
  check_windows(trial, groups, inputs, trial.pick({1, 4, 15, 16, 17, 33}), 6);
}

void depthwise(Trial& trial) {
  const int64_t groups = trial.channels();
  const int64_t multiplier = trial.pick({1, 1, 1, 1, 2, 3});
  check_windows(trial, groups, 1, multiplier, trial.one_in(10) ? 100 : 10);
}

void sliding_depthwise(Trial& trial) {
  const auto [taps, stride] = kSquareWindows[trial.between(0, std::size(kSquareWindows) - 1)];
  Axis across{1, 1, taps, stride, trial.pick({0, taps / 2, taps / 2, taps})};
  across.input =
      std::max<int64_t>(1, taps - 2 * across.padding) + trial.between(0, trial.one_in(10) ? 130 : 8);
  across.output = (across.input + 2 * across.padding - taps) / stride + 1;
  const Axis down = draw_axis(trial, taps, false, across.input < 4 ? 20 : 3);
  const int64_t groups = across.input > 20 ? trial.between(2, 20) : trial.channels();
  check_convolution(trial, {8, groups, 1, groups, 2, taps, taps}, down, across);
}

void pointwise(Trial& trial) {
  const WeightShape shape{8, trial.channels(), trial.channels(), 1, 2};
  const int64_t height = trial.between(1, 3);
  const int64_t width = trial.between(1, trial.one_in(10) ? 100 : 9);
  check_convolution(trial, shape, {height, height}, {width, width}, trial.one_in(3));
}

// A matrix unit takes these in several steps and blocks, with quads and rows left over.
void long_rows(Trial& trial) {
  const int64_t taps = trial.pick({1, 1, 3});
  const int64_t inputs = trial.pick({64, 68, 100, 128, 132, 148, 200, 260}) / (taps == 1 ? 1 : 2);
  const int64_t height = trial.between(1, 3);
  const int64_t width = trial.pick({2, 5, 8, 11, 16, 17, 24, 33});
  const WeightShape shape{8, trial.channels(), inputs, 1, 2, taps, taps};
  check_convolution(trial, shape, {height, height, taps, 1, taps / 2}, {width, width, taps, 1, taps / 2});
}

void longest_filters(Trial& trial) {
  const WeightShape shape{8, 1, kMostFilterWeights};
  const int level = static_cast<int>(trial.pick({0, 255}));
  const std::vector<int8_t> levels(shape.inputs,
                                   static_cast<int8_t>(trial.pick({-128, -65, -64, 64, 65, 127})));
  const float scale = 1;
  const float bias = 0;
  std::vector<uint8_t> packed(shape.packed_bytes());
  pack(shape, PlainWeights<From>{levels.data(), &scale, &bias}, packed.data());
  const std::vector<uint8_t> x(shape.inputs, static_cast<uint8_t>(level));
  const Image image{x.data(), {1, 255 - level}, 1, 1, 1, shape.inputs};
  Buffer y = trial.buffer(1, true);
  convolve({image, {}, {}, {packed.data(), shape.packed_bytes()}, {{}, y.output(), {}}, {}});
  const auto sum = static_cast<double>(shape.inputs * (2 * level - 255) * levels[0]);
  expect(y.floats[0] == static_cast<float>(sum), "the exact sum");
}

Reals rotated(const Reals& row) {
  Reals result(row.size());
  for (size_t first = 0, size = kRotationBlock; first < row.size(); first += size) {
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

void scale_by_factors(const RowTransform& transform, Reals& row) {
  for (int64_t feature = 0; transform.factors != nullptr && feature < transform.features; ++feature) {
    row[feature] *= transform.factors[feature];
  }
}

// Draws a row, and gives what the layer makes of it. Which way a near tie goes rests on the order of float
// sums, so a row that has one is drawn again.
Reals draw_row(Trial& trial, const RowTransform& transform, float* x) {
  const std::vector<float> drawn = trial.floats(transform.features);
  std::copy(drawn.begin(), drawn.end(), x);
  Reals row(drawn.begin(), drawn.end());
  scale_by_factors(transform, row);
  row = transform.is_rotated ? rotated(row) : row;
  double step = 0;
  for (const double value : row) {
    step = std::max(step, std::abs(value) / 127);
  }
  for (double& value : row) {
    if (std::abs(std::remainder(value / step, 1)) > .4998) {
      return draw_row(trial, transform, x);
    }
    value = std::round(value / step) * step;
  }
  return row;
}

void dynamic_linear(Trial& trial) {
  const WeightShape shape{trial.pick({4, 8}), trial.channels(), trial.one_in(5) ? 255 : trial.channels()};
  const DrawnWeights weights(trial, shape);
  const std::vector<float> factors = trial.floats(shape.inputs);
  const RowTransform transform{trial.one_in(2) ? factors.data() : nullptr, trial.one_in(2), shape.inputs};
  const bool is_gated = DynamicLinear::can_gate(shape) && !trial.one_in(3);
  const int64_t outputs = shape.outputs / (is_gated ? 2 : 1);
  const int64_t rows = trial.one_in(40) ? 140 : trial.pick({0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 13});
  const Activation activation = trial.activation();
  const std::vector<float> residual = trial.floats(trial.one_in(2) ? rows * outputs : 0);

  std::vector<float> x(rows * shape.inputs);
  Reals expected;
  for (int64_t index = 0; index < rows; ++index) {
    const Reals row = draw_row(trial, transform, &x[index * shape.inputs]);
    Reals sums(shape.outputs);
    add_tap(shape, weights, 0, row.data(), sums.data());
    for (int64_t output = 0; output < outputs; ++output) {
      const double gate = is_gated ? sums[outputs + output] + weights.bias(outputs + output) : 1;
      const double other = residual.empty() ? 0 : residual[expected.size()];
      expected.push_back(activated(sums[output] + weights.bias(output), activation) * gate + other);
    }
  }
  Buffer y = trial.buffer(rows * outputs, true);
  multiply_dynamically({x.data(), rows, transform, weights.view(), activation, is_gated,
                        residual.empty() ? nullptr : residual.data(), y.floats.data()});
  expect_close(y, expected);
}

void embedding(Trial& trial) {
  const WeightShape shape{trial.pick({4, 8}), trial.channels(), trial.channels()};
  const DrawnWeights weights(trial, shape);
  const std::vector<float> factors = trial.floats(shape.inputs);
  const RowTransform transform{trial.one_in(2) ? factors.data() : nullptr, trial.one_in(2), shape.inputs};
  const int64_t count = trial.pick({0, 1, 2, 3, 40});
  std::vector<int64_t> indices(count);
  Reals expected;
  for (int64_t& index : indices) {
    index = trial.between(0, shape.outputs - 1);
    Reals row(weights.filter(index), weights.filter(index) + shape.inputs);
    row = transform.is_rotated ? rotated(row) : row;
    scale_by_factors(transform, row);
    expected.insert(expected.end(), row.begin(), row.end());
  }
  Buffer y = trial.buffer(count * shape.inputs, true);
  look_up_rows(weights.view(), transform, indices.data(), count, y.floats.data());
  expect_close(y, expected);
}

const Test kTests[] = {
    {"dense", 600, dense},
    {"grouped", 300, grouped},
    {"depthwise", 500, depthwise},
    {"sliding_depthwise", 400, sliding_depthwise},
    {"pointwise", 750, pointwise},
    {"long_rows", 60, long_rows},
    {"longest_filters", 120, longest_filters},
    {"dynamic_linear", 750, dynamic_linear},
    {"embedding", 240, embedding},
};

}  // namespace

}  // namespace turbo::tests
