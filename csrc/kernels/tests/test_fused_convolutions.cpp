// Tests of the float depthwise layer, and of the layers that do more than one convolution does.
#include <deque>

#include "layers/convolution_chain.h"
#include "layers/depthwise_float.h"
#include "layers/preactivation.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

WindowAxis random_axis(Rng& rng, int64_t max_extra) {
  WindowAxis axis{1, 1, rng.pick({1, 2, 3, 3, 5, 5, 7})};
  axis.stride = rng.pick({1, 1, 2, 2, 3});
  axis.dilation = rng.pick({1, 1, 1, 2});
  const int64_t size = axis.dilated_size();
  axis.padding = rng.pick({0, size / 2, size / 2, size});
  axis.input = std::max<int64_t>(1, size - 2 * axis.padding) + rng.between(0, max_extra);
  axis.output = (axis.input + 2 * axis.padding - size) / axis.stride + 1;
  return axis;
}

// Runs a 1x1 convolution on its own.
void run_pointwise(const Buffer& x, int64_t pixels, const PackedWeights& weights, const PostOps& post_ops) {
  const ImageView image{x.quantized.data(), x.qparams, 1, 1, pixels, weights.shape().inputs};
  convolve(ConvolutionLayer{image, {}, {pixels, pixels}, weights, post_ops, {}});
}

double depthwise_output(const FloatDepthwiseLayer& layer, const Buffer& x, int64_t pixel, int64_t channel) {
  const WindowAxis& vertical = layer.vertical;
  const WindowAxis& horizontal = layer.horizontal;
  const int64_t image = pixel / horizontal.output / vertical.output;
  double sum = layer.bias[channel];
  for (int64_t tap = 0; tap < vertical.taps * horizontal.taps; ++tap) {
    const int64_t row =
        vertical.input_index(pixel / horizontal.output % vertical.output, tap / horizontal.taps);
    const int64_t column = horizontal.input_index(pixel % horizontal.output, tap % horizontal.taps);
    if (row >= 0 && column >= 0) {
      const int64_t input = (image * vertical.input + row) * horizontal.input + column;
      sum += x.dequantized(input * layer.channels + channel) * layer.weights[tap * layer.channels + channel];
    }
  }
  return activated(sum, layer.activation);
}

void float_depthwise(Rng& rng) {
  const bool has_strips = rng.one_in(12);
  const bool has_expansion = rng.one_in(2);
  const int64_t channels = has_strips ? rng.between(1, 5) : rng.channels();
  const int64_t inputs = has_expansion ? rng.pick({4, 8, 68}) : channels;
  const int64_t batch = rng.between(1, 2);
  const WindowAxis vertical = random_axis(rng, has_strips ? 2 : 9);
  const WindowAxis horizontal = random_axis(rng, has_strips ? 400 : 9);
  const int64_t input_pixels = batch * vertical.input * horizontal.input;
  const int64_t pixels = vertical.output * horizontal.output;
  const Buffer x = rng.buffer(input_pixels * inputs, !has_expansion && rng.one_in(2));
  const std::vector<float> weights = rng.floats(vertical.taps * horizontal.taps * channels, -.5, .5);
  const std::vector<float> bias = rng.floats(channels);
  Buffer y = rng.buffer(batch * pixels * channels, rng.one_in(2));
  Buffer means = rng.buffer(batch * channels, true);
  FloatDepthwiseLayer layer{x.input(),  batch,          vertical,    horizontal,
                            channels,   weights.data(), bias.data(), rng.activation(),
                            y.output(), nullptr,        nullptr,     {}};
  layer.means = y.is_float ? means.floats.data() : nullptr;

  const RandomWeights expansion(rng, {8, channels, inputs, 1, 2});
  const PackedWeights packed = expansion.view();
  Buffer wide = x;
  if (has_expansion) {
    layer.expansion = &packed;
    layer.expansion_activation = rng.activation();
    wide = rng.buffer(input_pixels * channels, true);
    run_pointwise(x, input_pixels, packed, {layer.expansion_activation, wide.output(), {}});
  }
  convolve(layer);

  Doubles expected(batch * pixels * channels);
  Doubles expected_means(batch * channels);
  for (int64_t index = 0; index < batch * pixels * channels; ++index) {
    expected[index] = depthwise_output(layer, wide, index / channels, index % channels);
    expected_means[index / (pixels * channels) * channels + index % channels] +=
        expected[index] / static_cast<double>(pixels);
  }
  expect_close(y, expected);
  if (y.is_float) {
    expect_close(means, expected_means);
  }
}

// The gains are integers and the scales are equal, so the preactivation rounds nothing.
void preactivated(Rng& rng) {
  const int64_t pixels = rng.between(1, rng.one_in(10) ? 300 : 12);
  const QParams qparams{.25, static_cast<int>(rng.between(0, 255))};
  std::vector<std::vector<uint8_t>> data(rng.between(1, 3));
  std::vector<ChannelPart> parts;
  int64_t inputs = 0;
  for (std::vector<uint8_t>& part : data) {
    const int64_t channels = rng.channels();
    part = rng.bytes(pixels * channels);
    parts.push_back({part.data(), channels});
    inputs += channels;
  }
  std::vector<float> gain(inputs);
  std::vector<float> bias(inputs);
  std::generate(gain.begin(), gain.end(), [&] { return static_cast<float>(rng.between(-2, 2)); });
  std::generate(bias.begin(), bias.end(), [&] { return static_cast<float>(rng.between(-9, 9)); });
  const float low = rng.one_in(2) ? 0 : -INFINITY;
  const float high = rng.one_in(2) ? 6 : INFINITY;

  Buffer joined{{}, {}, false, {qparams.scale, static_cast<int>(rng.between(0, 255))}};
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    int64_t channel = 0;
    for (const ChannelPart& part : parts) {
      for (int64_t index = pixel * part.channels; index < (pixel + 1) * part.channels; ++index, ++channel) {
        const float x = static_cast<float>(part.data[index] - qparams.zero_point) * qparams.scale;
        const float steps = std::clamp(x * gain[channel] + bias[channel], low, high) / qparams.scale;
        joined.quantized.push_back(std::clamp(static_cast<int>(steps) + joined.qparams.zero_point, 0, 255));
      }
    }
  }
  const RandomWeights weights(rng, {8, rng.channels(), inputs, 1, 2});
  const int64_t count = pixels * weights.view().shape().outputs;
  const Buffer residual = rng.buffer(count, rng.one_in(3));
  Buffer y = rng.buffer(count, rng.one_in(3));
  Buffer expected = y;
  PostOps post_ops{rng.activation(), y.output(), rng.one_in(2) ? residual.input() : InputView{}};
  convolve(PreactivatedLayer{parts, qparams, pixels, gain.data(), bias.data(), low, high, joined.qparams,
                             weights.view(), post_ops});
  post_ops.output = expected.output();
  run_pointwise(joined, pixels, weights.view(), post_ops);
  expect(y.floats == expected.floats && y.quantized == expected.quantized, "the bits of the separate layers");
}

// Returns an axis whose windows all reach the input.
WindowAxis axis_over(Rng& rng, int64_t input) {
  WindowAxis axis{input, 1, rng.pick({1, 3, 3, 5})};
  axis.stride = rng.pick({1, 1, 1, 2, 3});
  axis.dilation = rng.pick({1, 1, 1, 2});
  const int64_t size = axis.dilated_size();
  axis.padding = rng.between(std::max<int64_t>(0, divide_up(size - input, 2)), size - 1);
  axis.output = (input + 2 * axis.padding - size) / axis.stride + 1;
  return axis;
}

void chains(Rng& rng) {
  ImageView x{nullptr, {.25, 7}, rng.between(1, 2), rng.between(1, 24), rng.between(1, 4), 0};
  ConvolutionChain chain;
  std::vector<std::vector<uint8_t>> data(rng.between(1, 2));
  for (std::vector<uint8_t>& part : data) {
    const int64_t channels = rng.pick({1, 3, 4, 8});
    part = rng.bytes(x.pixels() * channels, 0, 200);
    chain.parts.push_back(
        {part.data(), {.25, static_cast<int>(rng.pick({7, 7, 2}))}, x.batch, x.height, x.width, channels});
    x.channels += channels;
  }
  Buffer expected{{}, {}, false, x.qparams};
  for (int64_t pixel = 0; pixel < x.pixels(); ++pixel) {
    for (const ImageView& part : chain.parts) {
      for (int64_t index = pixel * part.channels; index < (pixel + 1) * part.channels; ++index) {
        expected.quantized.push_back(part.data[index] - part.qparams.zero_point + x.qparams.zero_point);
      }
    }
  }
  std::deque<RandomWeights> weights;
  Buffer residual;
  for (int64_t left = rng.between(1, 3); left-- > 0;) {
    const WindowAxis vertical = axis_over(rng, x.height);
    const WindowAxis horizontal = axis_over(rng, x.width);
    const int64_t groups = rng.one_in(3) ? x.channels : 1;
    const int64_t outputs = groups > 1 ? groups : rng.pick({3, 4, 17});
    weights.emplace_back(
        rng, WeightShape{8, outputs, x.channels / groups, groups, 2, 0, vertical.taps, horizontal.taps});
    const int64_t count = x.batch * vertical.output * horizontal.output * outputs;
    Buffer y = rng.buffer(count, left == 0 && rng.one_in(3));
    residual = rng.buffer(count, rng.one_in(3));
    chain.post_ops = {rng.activation(), y.output(),
                      left == 0 && rng.one_in(2) ? residual.input() : InputView{}};
    chain.layers.push_back(
        {x.qparams, vertical, horizontal, weights.back().view(), chain.post_ops.activation});
    x.data = expected.quantized.data();
    convolve(ConvolutionLayer{x, vertical, horizontal, weights.back().view(), chain.post_ops, {}});
    x = {nullptr, y.qparams, x.batch, vertical.output, horizontal.output, outputs};
    expected = std::move(y);
  }
  Buffer y = rng.buffer(x.pixels() * x.channels, expected.is_float);
  y.qparams = expected.qparams;
  chain.post_ops.output = y.output();
  convolve(chain, rng.between(1, 5));
  expect(y.floats == expected.floats && y.quantized == expected.quantized, "the bits of the separate layers");
}

const Test kTests[] = {
    {"float_depthwise", 200, float_depthwise}, {"preactivated", 100, preactivated}, {"chains", 150, chains}};

}  // namespace

}  // namespace turbo::tests
