// Tests of the float layers: attention, RoPE, the KV cache, norms and recurrent steps.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "layers/attention.h"
#include "layers/norms.h"
#include "layers/recurrent.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

HeadLayout random_layout(Rng& rng, const HeadSizes& sizes, bool has_dense_rows) {
  if (has_dense_rows || !rng.one_in(4)) {
    return dense_layout(4, sizes, rng.one_in(2));
  }
  HeadLayout layout =
      dense_layout(4, {sizes[kBatch], sizes[kHead], sizes[kFeature], sizes[kPosition]}, false);
  layout.swap_last_axes();
  return layout;
}

struct RandomHeads {
  HeadTensor<const float> heads;
  std::vector<float> floats;

  RandomHeads(Rng& rng, const HeadSizes& sizes, bool has_dense_rows = false)
      : heads{random_layout(rng, sizes, has_dense_rows)}, floats(rng.floats(heads.elements(), -1, 1)) {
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

struct OutputHeads {
  HeadTensor<float> heads;
  Buffer buffer;

  OutputHeads(Rng& rng, const HeadSizes& sizes)
      : heads{dense_layout(4, sizes, false)}, buffer(rng.buffer(heads.elements(), true)) {
    heads.data = buffer.floats.data();
  }
};

void attention(Rng& rng) {
  const int64_t batch = rng.between(1, 2);
  const int64_t group = rng.between(1, 2);
  const int64_t positions = rng.pick({1, 1, 2, 5, 7, 15, 100});
  const int64_t length = rng.pick({1, 3, 8, 16, 17, 33, 45});
  const int64_t features = rng.pick({1, 7, 16, 20, 33});
  const RandomHeads queries(rng, {batch, 2 * group, positions, features});
  const RandomHeads keys(rng, {batch, 2, length, features});
  const RandomHeads values(rng, {batch, 2, length, rng.channels()});
  const RandomHeads bias(rng, {1, 1, positions, length});
  const int64_t padded_from = rng.between(0, length);
  std::vector<uint8_t> visible(length);
  std::fill_n(visible.begin(), padded_from, 1);

  AttentionLayer layer;
  layer.queries = queries.heads;
  layer.keys = keys.heads;
  layer.values = values.heads;
  const bool has_bias = rng.one_in(2);
  const bool is_padded = rng.one_in(2);
  layer.biases[1] = has_bias ? bias.heads : HeadTensor<const float>{};
  layer.bool_mask = {dense_layout(4, {1, 1, 1, length}, false), is_padded ? visible.data() : nullptr};
  layer.is_causal = rng.one_in(3);
  layer.scale = .5F;
  layer.zero_masked_rows = true;
  layer.repeats = group;
  const HeadSizes sizes = layer.broadcast_operands().value_or(HeadSizes{});
  const OutputHeads y(rng, sizes);
  expect(y.heads.elements() > 0 && layer.run(y.heads), "the call to be taken");

  Doubles expected;
  for_each_row(sizes, [&](int64_t sample, int64_t head, int64_t query) {
    const int64_t seen = std::min(is_padded ? padded_from : length, layer.is_causal ? query + 1 : length);
    Doubles sums(sizes[kFeature]);
    double total = 1e-300;
    for (int64_t key = 0; key < seen; ++key) {
      double score = has_bias ? bias.at(0, 0, query, key) : 0;
      for (int64_t pos = 0; pos < features; ++pos) {
        score += queries.at(sample, head, query, pos) * keys.at(sample, head / group, key, pos) / 2;
      }
      total += std::exp(score);
      for (int64_t pos = 0; pos < sizes[kFeature]; ++pos) {
        sums[pos] += std::exp(score) * values.at(sample, head / group, key, pos);
      }
    }
    for (const double sum : sums) {
      expected.push_back(sum / total);
    }
  });
  expect_close(y.buffer, expected);
}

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

void caches(Rng& rng) {
  const int64_t features = rng.channels();
  const int64_t cached = rng.between(0, 60);
  const RandomHeads cache(rng, {2, 3, cached, features}, true);
  const RandomHeads x(rng, {2, 3, 2, features}, true);
  const OutputHeads y(rng, {2, 3, cached + 2, features});
  append_kv_cache(cache.heads, x.heads, y.heads);
  Doubles expected;
  for_each_row(y.heads.sizes, [&](int64_t batch, int64_t head, int64_t position) {
    for (int64_t pos = 0; pos < features; ++pos) {
      expected.push_back(position < cached ? cache.at(batch, head, position, pos)
                                           : x.at(batch, head, position - cached, pos));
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
                       {"attention", 60, attention},
                       {"rotary_embedding", 15, rotary_embedding},
                       {"caches", 15, caches},
                       {"norms", 30, norms}};

}  // namespace

}  // namespace turbo::tests
