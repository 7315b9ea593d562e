// Tests of the float layers: RoPE, the KV cache, norms and recurrent steps.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "layers/attention.h"
#include "layers/norms.h"
#include "layers/recurrent.h"
#include "tests/random_heads.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

void rotary_embedding(Rng& rng) {
  const int64_t half = rng.channels();
  const HeadSizes sizes = {2, 3, rng.between(1, 40), 2 * half};
  const RandomHeads x(rng, sizes, true);
  const RandomHeads cos(rng, sizes, true);
  const RandomHeads sin(rng, sizes, true);
  const OutputHeads y(rng, sizes);
  apply_rope(x.heads, cos.heads, sin.heads, y.heads);
  Doubles expected;
  for_each_row(sizes, [&](auto... row) {
    for (int64_t pos = 0; pos < 2 * half; ++pos) {
      const double partner = pos < half ? -x.at(row..., pos + half) : x.at(row..., pos - half);
      expected.push_back(x.at(row..., pos) * cos.at(row..., pos) + partner * sin.at(row..., pos));
    }
  });
  expect_close(y.buffer, expected);
}

void norms(Rng& rng) {
  const int64_t rows = rng.pick({1, 3, 300});
  const int64_t features = rng.channels();
  const std::vector<float> x = rng.floats(rows * features);
  const std::vector<float> residual = rng.floats(rows * features);
  const std::vector<float> weight = rng.floats(features);
  const bool is_centred = rng.one_in(2);
  Buffer y = rng.buffer(rows * features, true);
  const NormParams first{x.data(),        residual.data(), weight.data(), weight.data(), nullptr,
                         y.floats.data(), features,        .5F,           is_centred};
  expect(normalize_rows(first, rows), "finite rows");
  Doubles expected;
  for (int64_t start = 0; start < rows * features; start += features) {
    const auto sum = [&](int64_t pos) { return double{x[start + pos]} + residual[start + pos]; };
    double mean = 0;
    double square = 0;
    for (int64_t pos = 0; pos < features; ++pos) {
      mean += is_centred ? sum(pos) / static_cast<double>(features) : 0;
      square += sum(pos) * sum(pos) / static_cast<double>(features);
    }
    for (int64_t pos = 0; pos < features; ++pos) {
      expected.push_back(((sum(pos) - mean) / std::sqrt(square - mean * mean + .5) + 1) * weight[pos]);
    }
  }
  expect_close(y, expected);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Runs one step, from a hidden state that quantization does not change.
void recurrent_steps(Rng& rng) {
  const int64_t features = rng.channels();
  const int64_t batch = rng.pick({1, 7});
  const bool is_lstm = rng.one_in(2);
  const int64_t gates = (is_lstm ? 4 : 3) * features;
  const RandomWeights weights(rng, {8, gates, features});
  const std::vector<float> inputs = rng.floats(batch * gates);
  const std::vector<float> first_cell = rng.floats(batch * features);
  std::vector<float> first_hidden(batch * features);
  std::generate(first_hidden.begin(), first_hidden.end(), [&] { return rng.one_in(2) ? .5F : -.5F; });
  std::vector<float> hidden = first_hidden;
  std::vector<float> cell = first_cell;
  Buffer y = rng.buffer(batch * features, true);
  run_recurrent({inputs.data(), 1, batch, weights.view(), false, hidden.data(),
                 is_lstm ? cell.data() : nullptr, y.floats.data()});
  Doubles expected;
  for (int64_t index = 0; index < batch * features; ++index) {
    const int64_t sample = index / features;
    const auto from_input = [&](int gate) {
      return inputs[sample * gates + gate * features + index % features];
    };
    const auto from_hidden = [&](int gate) {
      const int64_t output = gate * features + index % features;
      const double* filter = weights.filter(output);
      return std::inner_product(filter, filter + features, &first_hidden[sample * features],
                                weights.bias(output));
    };
    const auto gate_value = [&](int gate) { return sigmoid(from_input(gate) + from_hidden(gate)); };
    if (is_lstm) {
      const double state =
          gate_value(1) * first_cell[index] + gate_value(0) * std::tanh(from_input(2) + from_hidden(2));
      expected.push_back(gate_value(3) * std::tanh(state));
    } else {
      const double candidate = std::tanh(from_input(2) + gate_value(0) * from_hidden(2));
      expected.push_back(candidate + gate_value(1) * (first_hidden[index] - candidate));
    }
  }
  expect_close(y, expected);
  expect(hidden == y.floats, "the last state to be the last result");
}

const Test kTests[] = {{"recurrent_steps", 20, recurrent_steps},
                       {"rotary_embedding", 15, rotary_embedding},
                       {"norms", 30, norms}};

}  // namespace

}  // namespace turbo::tests
