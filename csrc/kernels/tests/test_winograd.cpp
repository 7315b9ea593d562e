// Winograd's algorithm must give the bits of the GEMM, which test_gemm_layers.cpp compares with naive loops.
#include "layers/convolution.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

WindowAxis random_axis(Rng& rng, int64_t max_output) {
  const int64_t padding = rng.pick({0, 1, 1, 1, 2, 3});
  const int64_t output = std::max(rng.between(1, max_output), 2 * padding - 1);
  return {output + 2 - 2 * padding, output, 3, 1, padding};
}

void same_bits(Rng& rng) {
  // The tiles of a large image take several blocks, and many channels take several chunks.
  const bool is_large = rng.one_in(12);
  const int64_t inputs = is_large ? 4 : rng.pick({4, 8, 12, 16, 20, 32, 36, 64, 132, 260});
  const WindowAxis vertical = random_axis(rng, is_large ? 50 : 6);
  const WindowAxis horizontal = random_axis(rng, is_large ? 50 : inputs > 64 ? 5 : 18);
  const bool is_volume = !is_large && (inputs <= 32 || inputs == 64) && rng.one_in(4);
  const WindowAxis depth = is_volume ? WindowAxis{3, 2, 3, 2, 1} : WindowAxis{};
  const WeightShape shape{
      8, is_large ? 5 : rng.channels(), inputs, 1, is_volume ? 3 : 2, is_volume ? 3 : 0, 3 * depth.taps, 3};
  const RandomWeights weights(rng, shape);
  const int64_t batch = rng.between(1, 2);
  const int64_t count = batch * depth.output * vertical.output * horizontal.output * shape.outputs;
  const Buffer x = rng.buffer(batch * depth.input * vertical.input * horizontal.input * inputs, false);
  const Buffer residual = rng.buffer(count, rng.one_in(3));
  Buffer y = rng.buffer(count, rng.one_in(3));
  Buffer expected = y;
  const PostOps post_ops{rng.activation(), y.output(), rng.one_in(2) ? residual.input() : InputView{},
                         rng.one_in(2)};
  const ImageView image{x.quantized.data(), x.qparams, batch,      vertical.input,
                        horizontal.input,   inputs,    depth.input};
  ConvolutionLayer layer{image, vertical, horizontal, weights.view(), post_ops, {}, nullptr, depth};
  expect(suits_winograd(layer), "a layer that suits the algorithm");
  // Random weights may all have the largest magnitude.
  const bool has_run = try_winograd(layer);
  expect(has_run || inputs > 227, "sums that are always exact");
  layer.post_ops.output = expected.output();
  convolve_by_gemm(layer);
  expect(!has_run || (y.floats == expected.floats && y.quantized == expected.quantized),
         "the bits of the GEMM");
}

// One filter has the largest sum of magnitudes that is exact, or one more. The inputs drive it to an extreme.
void largest_sums(Rng& rng) {
  constexpr int64_t kLimit = (int64_t{1} << 18) - 1;
  const WeightShape shape{8, 17, 232, 1, 2, 0, 3, 3};
  const int64_t norm = kLimit + rng.between(0, 1);
  const int weight = static_cast<int>(rng.pick({-128, 127}));
  const int64_t output = rng.between(0, shape.outputs - 1);
  std::vector<int8_t> quantized(shape.outputs * shape.filter_size());
  for (int64_t left = norm, index = output * shape.filter_size(); left > 0;
       left -= std::abs(weight), ++index) {
    quantized[index] = static_cast<int8_t>(std::clamp<int64_t>(weight, -left, left));
  }
  const std::vector<float> scale(shape.outputs, 1);
  const std::vector<float> bias(shape.outputs, 0);
  std::vector<uint8_t> packed(shape.packed_bytes());
  pack(shape, UnpackedWeights8<ConstPointer>{quantized.data(), scale.data(), bias.data()}, packed.data());

  const int value = static_cast<int>(rng.pick({0, 255}));
  const std::vector<uint8_t> x(kWinogradPositions * shape.inputs, static_cast<uint8_t>(value));
  const ImageView image{x.data(), {1, 255 - value}, 1, kWinogradInputs, kWinogradInputs, shape.inputs};
  const WindowAxis axis{kWinogradInputs, kWinogradOutputs, 3};
  Buffer y = rng.buffer(shape.outputs * kWinogradOutputs * kWinogradOutputs, true);
  const bool has_run =
      try_winograd({image, axis, axis, {packed.data(), shape.packed_bytes()}, {{}, y.output(), {}}, {}});
  expect(has_run == (norm == kLimit), "a refusal just past the limit");
  const auto sum = static_cast<float>((weight < 0 ? -norm : norm) * (2 * value - 255));
  for (size_t index = output; has_run && index < y.floats.size(); index += shape.outputs) {
    expect(y.floats[index] == sum, "the exact sum");
  }
}

const Test kTests[] = {{"winograd", 60, same_bits}, {"winograd_largest_sums", 16, largest_sums}};

}  // namespace

}  // namespace turbo::tests
