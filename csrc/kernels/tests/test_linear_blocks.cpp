// Tests of dynamic linear layers that run together with a norm or a hidden layer.
#include <cmath>

#include "layers/dynamic_linear.h"
#include "layers/isa.h"
#include "layers/norms.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

// The separate layers have their own references, and a block gives their bits.
void linear_blocks(Rng& rng) {
  const int64_t rows = rng.one_in(8) ? rng.pick({70, 200}) : rng.pick({0, 1, 2, 5, 13, 33});
  const int64_t features = rng.channels();
  const bool is_gated = rng.one_in(3);
  const int64_t width = is_gated ? rng.pick({16, 48}) : rng.channels();
  const RandomWeights hidden_weights(rng, {rng.pick({4, 8, 8}), width * (is_gated ? 2 : 1), features});
  const RandomWeights last_weights(rng, {rng.pick({4, 8, 8}), rng.channels(), width});
  const int64_t outputs = last_weights.view().shape().outputs;
  const std::vector<float> x = rng.floats(rows * features);
  const std::vector<float> gains = rng.floats(features);
  const std::vector<float> residual = rng.floats(rng.one_in(2) ? rows * outputs : 0);
  std::vector<float> normalized(x.size());
  std::vector<float> between(rows * width);
  std::vector<float> expected(rows * outputs);
  const NormParams norm{x.data(),     nullptr,           gains.data(), rng.one_in(2) ? gains.data() : nullptr,
                        nullptr,      normalized.data(), features,     .1F,
                        rng.one_in(2)};
  const bool has_norm = !rng.one_in(3);
  const Activation activation = rng.activation();
  DynamicLinearLayer hidden{has_norm ? normalized.data() : x.data(),
                            rows,
                            {gains.data(), rng.one_in(2), features},
                            hidden_weights.view(),
                            activation,
                            is_gated,
                            nullptr,
                            between.data()};
  DynamicLinearLayer last{between.data(),
                          rows,
                          {nullptr, rng.one_in(2), width},
                          last_weights.view(),
                          {},
                          false,
                          residual.empty() ? nullptr : residual.data(),
                          expected.data()};
  if (activation.kind == ActivationKind::kGelu) {
    hidden.activation.kind = ActivationKind::kLowPrecisionGelu;
  }
  expect(normalize_rows(norm, rows), "finite rows");
  run_dynamic_linear(hidden);
  run_dynamic_linear(last);

  Buffer hidden_y = rng.buffer(rows * width, true);
  hidden.x = x.data();
  hidden.norm = has_norm ? &norm : nullptr;
  hidden.y = hidden_y.floats.data();
  run_dynamic_linear(hidden);
  expect_close(hidden_y, {between.begin(), between.end()}, 0);

  Buffer y = rng.buffer(rows * outputs, true);
  hidden.activation = activation;
  last.x = hidden.y = nullptr;
  last.y = y.floats.data();
  run_feed_forward(hidden, last);
  expect_close(y, {expected.begin(), expected.end()}, 0);
}

void low_precision_gelu(Rng& rng) {
  const Activation activation{ActivationKind::kLowPrecisionGelu};
  const auto range = static_cast<float>(rng.pick({1, 6, 6, 1000}));
  const Buffer x{rng.floats(500, -range, range), {}, true, {}};
  Buffer y = rng.buffer(500, true);
  kernels().elementwise({{x.data(), true}, {}, {}, 1, 500, 0, 500}, make_epilogue(activation, y.output()));
  Doubles expected;
  for (int64_t index = 0; index < 500; ++index) {
    expected.push_back(activated(x.floats[index], activation));
    const double allowed = std::min(1e-4, .03 * std::abs(expected.back()) + 1e-8);
    expect(std::abs(y.floats[index] - expected.back()) <= allowed, "the documented accuracy");
  }
  expect_close(y, expected, 1e-4);
}

const Test kTests[] = {{"linear_blocks", 120, linear_blocks}, {"low_precision_gelu", 12, low_precision_gelu}};

}  // namespace

}  // namespace turbo::tests
