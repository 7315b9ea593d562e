// Tests of a head that computes only its best outputs exactly.
#include "layers/shortlist.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

void shortlists(Rng& rng) {
  const int64_t rows = rng.pick({1, 1, 2, 5, 8, 9});
  const int64_t features = rng.channels();
  const int64_t outputs = rng.pick({1, 17, 64, 1000});
  const RandomWeights weights(rng, {8, outputs, features});
  std::vector<uint8_t> nibbles(high_nibble_bytes(weights.view().shape()));
  pack_high_nibbles(weights.view(), nibbles.data());
  const std::vector<float> x = rng.floats(rows * features);
  const std::vector<uint8_t> excluded = rng.bytes(outputs, 0, 1);
  const int64_t best = rng.pick({1, 3, 50});

  std::vector<float> exact(rows * outputs);
  DynamicLinearLayer layer{x.data(), rows,        {nullptr, true, features}, weights.view(), {}, false,
                           nullptr,  exact.data()};
  run_dynamic_linear(layer);
  Buffer y = rng.buffer(rows * outputs, true);
  layer.y = y.floats.data();
  run_shortlisted_linear(layer, {nibbles.data(), best, excluded.data()});

  for (int64_t row = 0; row < rows; ++row) {
    std::vector<std::pair<float, float>> counted;
    for (int64_t output = 0; output < outputs; ++output) {
      if (excluded[output] == 0) {
        counted.emplace_back(y.floats[row * outputs + output], exact[row * outputs + output]);
      }
    }
    std::sort(counted.begin(), counted.end(), std::greater<>());
    for (int64_t rank = 0; rank < std::min(best, static_cast<int64_t>(counted.size())); ++rank) {
      expect(counted[rank].first == counted[rank].second, "the highest outputs to be exact");
    }
  }
  // A bound is six deviations of the low nibbles above its output, which is less than the outputs' range.
  expect_close(y, {exact.begin(), exact.end()}, outputs < 64 || features < 16 ? INFINITY : 1);
}

const Test kTests[] = {{"shortlists", 60, shortlists}};

}  // namespace

}  // namespace turbo::tests
