// The float layers: attention, rotary embedding, the cache, norms and recurrent steps.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "layers/attention.h"
#include "layers/norms.h"
#include "layers/recurrent.h"
#include "tests/drawn_weights.h"

namespace turbo::tests {

namespace {

HeadLayout draw_layout(Trial& trial, const HeadSizes& sizes, bool has_dense_rows) {
  if (has_dense_rows || !trial.one_in(4)) {
    return dense_layout(4, sizes, trial.one_in(2));
  }
  HeadLayout layout =
      dense_layout(4, {sizes[kBatch], sizes[kHead], sizes[kFeature], sizes[kPosition]}, false);
  layout.swap_last_axes();
  return layout;
}

struct Drawn {
  Heads<const float> heads;
  std::vector<float> floats;

  Drawn(Trial& trial, const HeadSizes& sizes, bool has_dense_rows = false)
      : heads{draw_layout(trial, sizes, has_dense_rows)}, floats(trial.floats(heads.elements(), -1, 1)) {
    heads.data = floats.data();
  }

  double at(int64_t batch, int64_t head, int64_t position, int64_t feature) const {
    return heads.row(batch, head, position)[feature * heads.strides[kFeature]];
  }
};

// Calls `visit(batch, head, position)` in the order of a contiguous tensor.
template <class Visit>
void for_each_row(const HeadSizes& sizes, Visit visit) {
  for (int64_t row = 0; row < sizes[kBatch] * sizes[kHead] * sizes[kPosition]; ++row) {
    visit(row / sizes[kPosition] / sizes[kHead], row / sizes[kPosition] % sizes[kHead],
          row % sizes[kPosition]);
  }
}

struct Result {
  Heads<float> heads;
  Buffer buffer;

  Result(Trial& trial, const HeadSizes& sizes)
      : heads{dense_layout(4, sizes, false)}, buffer(trial.buffer(heads.elements(), true)) {
    heads.data = buffer.floats.data();
  }
};

void attention(Trial& trial) {
  const int64_t batch = trial.between(1, 2);
  const int64_t group = trial.between(1, 2);
  const int64_t positions = trial.pick({1, 1, 2, 5, 7, 15, 100});
  const int64_t length = trial.pick({1, 3, 8, 16, 17, 33, 45});
  const int64_t features = trial.pick({1, 7, 16, 20, 33});
  const Drawn queries(trial, {batch, 2 * group, positions, features});
  const Drawn keys(trial, {batch, 2, length, features});
  const Drawn values(trial, {batch, 2, length, trial.channels()});
  const Drawn bias(trial, {1, 1, positions, length});
  const int64_t padded_from = trial.between(0, length);
  std::vector<uint8_t> visible(length);
  std::fill_n(visible.begin(), padded_from, 1);

  AttentionLayer layer;
  layer.queries = queries.heads;
  layer.keys = keys.heads;
  layer.values = values.heads;
  const bool has_bias = trial.one_in(2);
  const bool is_padded = trial.one_in(2);
  layer.biases[1] = has_bias ? bias.heads : Heads<const float>{};
  layer.flags = {dense_layout(4, {1, 1, 1, length}, false), is_padded ? visible.data() : nullptr};
  layer.is_causal = trial.one_in(3);
  layer.scale = .5F;
  layer.blind_gives_zeros = true;
  layer.repeats = group;
  const HeadSizes sizes = layer.fit().value_or(HeadSizes{});
  const Result y(trial, sizes);
  expect(y.heads.elements() > 0 && layer.run(y.heads), "the call to be taken");

  Reals expected;
  for_each_row(sizes, [&](int64_t sample, int64_t head, int64_t query) {
    const int64_t seen = std::min(is_padded ? padded_from : length, layer.is_causal ? query + 1 : length);
    Reals sums(sizes[kFeature]);
    double total = 1e-300;
    for (int64_t key = 0; key < seen; ++key) {
      double score = has_bias ? bias.at(0, 0, query, key) : 0;
      for (int64_t at = 0; at < features; ++at) {
        score += queries.at(sample, head, query, at) * keys.at(sample, head / group, key, at) / 2;
      }
      total += std::exp(score);
      for (int64_t at = 0; at < sizes[kFeature]; ++at) {
        sums[at] += std::exp(score) * values.at(sample, head / group, key, at);
      }
    }
    for (const double sum : sums) {
      expected.push_back(sum / total);
    }
  });
  expect_close(y.buffer, expected);
}

void rotary_embedding(Trial& trial) {
  const int64_t half = trial.channels();
  const HeadSizes sizes = {2, 3, trial.between(1, 40), 2 * half};
  const Drawn x(trial, sizes, true);
  const Drawn cos(trial, sizes, true);
  const Drawn sin(trial, sizes, true);
  const Result y(trial, sizes);
  embed_positions(x.heads, cos.heads, sin.heads, y.heads);
  Reals expected;
  for_each_row(sizes, [&](auto... row) {
    for (int64_t at = 0; at < 2 * half; ++at) {
      const double partner = at < half ? -x.at(row..., at + half) : x.at(row..., at - half);
      expected.push_back(x.at(row..., at) * cos.at(row..., at) + partner * sin.at(row..., at));
    }
  });
  expect_close(y.buffer, expected);
}

void caches(Trial& trial) {
  const int64_t features = trial.channels();
  const int64_t cached = trial.between(0, 60);
  const Drawn cache(trial, {2, 3, cached, features}, true);
  const Drawn x(trial, {2, 3, 2, features}, true);
  const Result y(trial, {2, 3, cached + 2, features});
  append_positions(cache.heads, x.heads, y.heads);
  Reals expected;
  for_each_row(y.heads.sizes, [&](int64_t batch, int64_t head, int64_t position) {
    for (int64_t at = 0; at < features; ++at) {
      expected.push_back(position < cached ? cache.at(batch, head, position, at)
                                           : x.at(batch, head, position - cached, at));
    }
  });
  expect_close(y.buffer, expected);
}

void norms(Trial& trial) {
  const int64_t rows = trial.pick({1, 3, 300});
  const int64_t features = trial.channels();
  const std::vector<float> x = trial.floats(rows * features);
  const std::vector<float> residual = trial.floats(rows * features);
  const std::vector<float> weight = trial.floats(features);
  const bool is_centred = trial.one_in(2);
  Buffer y = trial.buffer(rows * features, true);
  const Normalization first{x.data(),        residual.data(), weight.data(), weight.data(), nullptr,
                            y.floats.data(), features,        .5F,           is_centred};
  expect(normalize_rows(first, rows), "finite rows");
  Reals expected;
  for (int64_t start = 0; start < rows * features; start += features) {
    const auto sum = [&](int64_t at) { return double{x[start + at]} + residual[start + at]; };
    double mean = 0;
    double square = 0;
    for (int64_t at = 0; at < features; ++at) {
      mean += is_centred ? sum(at) / static_cast<double>(features) : 0;
      square += sum(at) * sum(at) / static_cast<double>(features);
    }
    for (int64_t at = 0; at < features; ++at) {
      expected.push_back(((sum(at) - mean) / std::sqrt(square - mean * mean + .5) + 1) * weight[at]);
    }
  }
  expect_close(y, expected);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// One step, from a hidden state that quantizing leaves as it is.
void recurrent_steps(Trial& trial) {
  const int64_t features = trial.channels();
  const int64_t batch = trial.pick({1, 7});
  const bool is_lstm = trial.one_in(2);
  const int64_t gates = (is_lstm ? 4 : 3) * features;
  const DrawnWeights weights(trial, {8, gates, features});
  const std::vector<float> inputs = trial.floats(batch * gates);
  const std::vector<float> first_cell = trial.floats(batch * features);
  std::vector<float> first_hidden(batch * features);
  std::generate(first_hidden.begin(), first_hidden.end(), [&] { return trial.one_in(2) ? .5F : -.5F; });
  std::vector<float> hidden = first_hidden;
  std::vector<float> cell = first_cell;
  Buffer y = trial.buffer(batch * features, true);
  run_steps({inputs.data(), 1, batch, weights.view(), false, hidden.data(), is_lstm ? cell.data() : nullptr,
             y.floats.data()});
  Reals expected;
  for (int64_t index = 0; index < batch * features; ++index) {
    const int64_t sample = index / features;
    const auto given = [&](int gate) { return inputs[sample * gates + gate * features + index % features]; };
    const auto fed_back = [&](int gate) {
      const int64_t output = gate * features + index % features;
      const double* filter = weights.filter(output);
      return std::inner_product(filter, filter + features, &first_hidden[sample * features],
                                weights.bias(output));
    };
    const auto opening = [&](int gate) { return sigmoid(given(gate) + fed_back(gate)); };
    if (is_lstm) {
      const double state = opening(1) * first_cell[index] + opening(0) * std::tanh(given(2) + fed_back(2));
      expected.push_back(opening(3) * std::tanh(state));
    } else {
      const double fresh = std::tanh(given(2) + opening(0) * fed_back(2));
      expected.push_back(fresh + opening(1) * (first_hidden[index] - fresh));
    }
  }
  expect_close(y, expected);
  expect(hidden == y.floats, "the last state to be the last result");
}

const Test kTests[] = {{"recurrent_steps", 20, recurrent_steps},
                       {"attention", 60, attention},
                       {"rotary_embedding", 15, rotary_embedding},
                       {"caches", 15, caches},
                       {"norms", 30, norms}};

}  // namespace

}  // namespace turbo::tests
