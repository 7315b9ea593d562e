// Tests of extremes, global averages and group norms.
#include <algorithm>
#include <array>
#include <cmath>

#include "layers/statistics.h"
#include "tests/harness.h"

namespace turbo::tests {

namespace {

void extremes(Rng& rng) {
  const int64_t count = rng.one_in(10) ? 200'000 : rng.between(1, 70);
  const auto centre = static_cast<float>(rng.pick({-3, 0, 3}));
  std::vector<float> x = rng.floats(count, centre - 2, centre + 2);
  const auto [low, high] = std::minmax_element(x.begin(), x.end());
  const Extremes found = extremes_of(x.data(), count);
  expect(found.low == std::min(*low, 0.F) && found.high == std::max(*high, 0.F), "the extremes");
  const float unusual[] = {NAN, -NAN, INFINITY, -INFINITY};
  const int64_t position = rng.between(0, count - 1);
  x[position] = unusual[rng.between(0, 3)];
  const Extremes spoilt = extremes_of(x.data(), count);
  expect(!std::isfinite(spoilt.high - spoilt.low), "a range that is not finite");
}

// The mean and the variance of some channels of one image.
std::array<double, 2> moments_of(const FloatImages& x, int64_t first, int64_t channels) {
  const float* image = x.data + first / x.channels * x.pixels * x.channels + first % x.channels;
  const auto count = static_cast<double>(x.pixels * channels);
  double mean = 0;
  double power = 0;
  for (int64_t index = 0; index < x.pixels * channels; ++index) {
    const double value = image[index / channels * x.channels + index % channels];
    mean += value / count;
    power += value * value / count;
  }
  return {mean, power - mean * mean};
}

void group_norms(Rng& rng) {
  const int64_t groups = rng.pick({1, 2, 5, 17});
  const int64_t size = rng.pick({1, 3, 4, 8});
  const int64_t batch = rng.between(1, 2);
  const int64_t pixels = rng.between(2, rng.one_in(4) ? 400 : 9);
  // A mean far above the spread would cancel in sums of plain squares.
  const auto centre = static_cast<float>(rng.pick({0, 1000}));
  const std::vector<float> values = rng.floats(batch * pixels * groups * size, centre - 2, centre + 2);
  const FloatImages x{values.data(), batch, pixels, groups * size};
  const std::vector<float> weight = rng.floats(x.channels);
  const std::vector<float> bias = rng.floats(x.channels);
  const bool is_affine = rng.one_in(2);
  Buffer means = rng.buffer(batch * x.channels, true);
  Buffer gains = means;
  Buffer biases = means;
  write_channel_means(x, means.floats.data());
  const GroupNorm norm{groups, is_affine ? weight.data() : nullptr, is_affine ? bias.data() : nullptr, .01};
  norm.write_affine(x, gains.floats.data(), biases.floats.data());

  Doubles expected_means;
  Doubles expected_gains;
  Doubles expected_biases;
  for (int64_t index = 0; index < batch * x.channels; ++index) {
    const auto [mean, variance] = moments_of(x, index / size * size, size);
    expected_means.push_back(moments_of(x, index, 1)[0]);
    expected_gains.push_back((is_affine ? weight[index % x.channels] : 1) / std::sqrt(variance + norm.eps));
    expected_biases.push_back((is_affine ? bias[index % x.channels] : 0) - mean * expected_gains.back());
  }
  expect_close(means, expected_means);
  expect_close(gains, expected_gains);
  expect_close(biases, expected_biases);
}

const Test kTests[] = {{"extremes", 90, extremes}, {"group_norms", 90, group_norms}};

}  // namespace

}  // namespace turbo::tests
