// Tests of attention, on float operands and on 16-bit ones.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "layers/attention.h"
#include "tests/random_heads.h"

namespace turbo::tests {

namespace {

constexpr double kInt16Tolerance = 2e-4;

template <class Element>
double element(const HeadTensor<const Element>& x, int64_t batch, int64_t head, int64_t row, int64_t column) {
  return x.data == nullptr ? 0 : x.row(batch, head, row)[column * x.strides[kFeature]];
}

// The layer's operands must have been broadcast.
Doubles attended(const AttentionLayer& layer) {
  const int64_t group = layer.queries.sizes[kHead] / layer.keys.sizes[kHead];
  Doubles expected;
  for_each_row(layer.queries.sizes, [&](int64_t batch, int64_t head, int64_t query) {
    Doubles scores(layer.keys.sizes[kPosition]);
    double highest = -DBL_MAX;
    for (int64_t key = 0; key < layer.keys.sizes[kPosition]; ++key) {
      for (int64_t pos = 0; pos < layer.keys.sizes[kFeature]; ++pos) {
        scores[key] += layer.scale * element(layer.queries, batch, head, query, pos) *
                       element(layer.keys.floats(), batch, head / group, key, pos);
      }
      scores[key] += element(layer.biases[0], batch, head, query, key) +
                     element(layer.biases[1], batch, head, query, key);
      const bool is_masked =
          layer.bool_mask.data != nullptr && element(layer.bool_mask, batch, head, query, key) == 0;
      scores[key] = is_masked || (layer.is_causal && key > query) ? -INFINITY : scores[key];
      highest = std::max(highest, scores[key]);
    }
    double total = 1e-300;
    for (double& score : scores) {
      score = std::exp(score - highest);
      total += score;
    }
    for (int64_t pos = 0; pos < layer.values.sizes[kFeature]; ++pos) {
      double sum = 0;
      for (int64_t key = 0; key < layer.keys.sizes[kPosition]; ++key) {
        sum += scores[key] * element(layer.values.floats(), batch, head / group, key, pos);
      }
      expected.push_back(sum / total);
    }
  });
  return expected;
}

AttentionLayer layer_of(const RandomHeads& queries, const RandomHeads& keys, const RandomHeads& values,
                        bool allows_int16) {
  AttentionLayer layer;
  layer.queries = queries.heads;
  layer.keys = keys.heads;
  layer.values = values.heads;
  layer.scale = .5F;
  layer.zero_masked_rows = true;
  layer.repeats = queries.heads.sizes[kHead] / keys.heads.sizes[kHead];
  layer.allows_int16 = allows_int16;
  return layer;
}

Buffer result_of(Rng& rng, AttentionLayer& layer) {
  const OutputHeads y(rng, layer.broadcast_operands().value_or(HeadSizes{}));
  expect(y.heads.elements() > 0 && layer.run(y.heads), "the call to be taken");
  return y.buffer;
}

void check(Rng& rng, AttentionLayer& layer) {
  const Buffer y = result_of(rng, layer);
  expect_close(y, attended(layer), layer.allows_int16 ? kInt16Tolerance : 1e-5);
}

template <bool kAllowsInt16>
void attention(Rng& rng) {
  const int64_t length = rng.pick({1, 3, 8, 16, 17, 33, 45, 70, kAllowsInt16 ? 300 : 45});
  const int64_t batch = length > 100 ? 1 : rng.between(1, 2);
  const int64_t group = rng.between(1, 2);
  const int64_t positions = rng.pick({1, 2, 5, 7, 15, 17, length > 20 ? 9 : 100});
  const int64_t features = rng.pick({1, 7, 16, 20, 33});
  const bool is_dense = kAllowsInt16 && !rng.one_in(8);
  const RandomHeads queries(rng, {batch, 2 * group, positions, features}, is_dense);
  const RandomHeads keys(rng, {batch, 2, length, features}, is_dense);
  const RandomHeads values(rng, {batch, 2, length, length > 100 ? 17 : rng.channels()}, is_dense);
  const RandomHeads bias(rng, {1, rng.pick({1, 2 * group}), positions, length});
  // Each sample's keys are padded on the right, and may be padded on the left or have a hole.
  std::vector<uint8_t> visible(batch * length);
  for (int64_t start = 0; start < batch * length; start += length) {
    const int64_t end = rng.between(0, length);
    const int64_t begin = rng.one_in(3) ? rng.between(0, end) : 0;
    std::fill(visible.begin() + start + begin, visible.begin() + start + end, 1);
    const int64_t hole = rng.between(0, 3 * length);
    visible[start + hole % length] &= hole < length ? 0 : 1;
  }
  AttentionLayer layer = layer_of(queries, keys, values, kAllowsInt16);
  layer.biases[1] = rng.one_in(2) ? bias.heads : HeadTensor<const float>{};
  layer.bool_mask = {dense_layout(4, {batch, 1, 1, length}, false), rng.one_in(2) ? visible.data() : nullptr};
  layer.is_causal = rng.one_in(3);
  check(rng, layer);
}

// Equal weights on values at the end of their range give the largest sums of integers.
void largest_sums(Rng& rng) {
  const int64_t length = rng.pick({255, 256, 257, 530});
  RandomHeads queries(rng, {1, 1, 7, 4}, true);
  RandomHeads keys(rng, {1, 1, length, 4}, true);
  RandomHeads values(rng, {1, 1, length, 3}, true);
  for (RandomHeads* operand : {&queries, &keys, &values}) {
    std::fill(operand->floats.begin(), operand->floats.end(), rng.one_in(2) ? 1.F : -1.F);
  }
  AttentionLayer layer = layer_of(queries, keys, values, true);
  check(rng, layer);
}

// A large common part of the keys leaves 16 bits too few for their differences. Only small queries take
// those.
void large_keys(Rng& rng) {
  const int64_t length = rng.pick({9, 40});
  RandomHeads queries(rng, {1, 2, 20, 16}, true);
  RandomHeads keys(rng, {1, 2, length, 16}, true);
  const RandomHeads values(rng, {1, 2, length, 5}, true);
  for (size_t start = 0; start < keys.floats.size(); start += 16) {
    keys.floats[start] = 8192;
  }
  for (size_t start = 0; start < queries.floats.size(); start += 16) {
    const float factor = rng.one_in(3) ? 1e-4F : 1;
    std::transform(&queries.floats[start], &queries.floats[start] + 16, &queries.floats[start],
                   [=](float x) { return x * factor; });
    queries.floats[start] = 0;
  }
  AttentionLayer layer = layer_of(queries, keys, values, true);
  layer.is_causal = rng.one_in(2);
  check(rng, layer);
}

// Each sample of a padded batch gets the bits that it gets alone, where other threads compute it.
void padded_batches(Rng& rng) {
  constexpr int64_t kSamples = 2;
  constexpr int64_t kHeads = 2;
  const int64_t length = rng.one_in(12) ? 270 : rng.pick({2, 6, 7, 20, 40, 100});
  const int64_t features = length > 50 ? 4 : rng.pick({4, 19});
  const HeadSizes sizes = {kSamples, kHeads, length, features};
  const RandomHeads queries(rng, sizes, true);
  RandomHeads keys(rng, sizes, true);
  const RandomHeads values(rng, sizes, true);
  const float fills[] = {-INFINITY, -FLT_MAX, -1e4F};
  std::vector<float> mask(kSamples * length, fills[rng.between(0, 2)]);
  const int64_t lengths[] = {rng.between(1, length), rng.between(1, std::min<int64_t>(length, 8))};
  // Large keys, among the tokens or in the padding, send some queries to the float kernel.
  const int64_t large = rng.between(0, 2 * length);
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    std::fill_n(&mask[sample * length], lengths[sample], 0.F);
    keys.floats[keys.heads.row(sample, 0, large % length) - keys.heads.data] = large < length ? 900 : 1;
  }
  AttentionLayer padded = layer_of(queries, keys, values, !rng.one_in(4));
  padded.is_causal = rng.one_in(4);
  const AttentionLayer unmasked = padded;
  padded.biases[0] = {dense_layout(4, {kSamples, 1, 1, length}, false), mask.data()};
  const Buffer together = result_of(rng, padded);
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    AttentionLayer alone = unmasked;
    const auto select_sample = [&](auto& operand) {
      operand.data = operand.row(sample, 0, 0);
      operand.sizes = {1, kHeads, lengths[sample], features};
    };
    select_sample(alone.queries);
    select_sample(alone.keys);
    select_sample(alone.values);
    const Buffer y = result_of(rng, alone);
    for (int64_t head = 0; head < kHeads; ++head) {
      const int64_t count = lengths[sample] * features;
      const float* in_batch = &together.floats[(sample * kHeads + head) * length * features];
      expect(std::memcmp(&y.floats[head * count], in_batch, count * sizeof(float)) == 0, "the same bits");
    }
    expect_close(y, attended(alone), 3e-3);
  }
}

const Test kTests[] = {{"attention", 60, attention<false>},
                       {"attention_int16", 80, attention<true>},
                       {"attention_largest_sums", 8, largest_sums},
                       {"attention_large_keys", 10, large_keys},
                       {"attention_padded_batches", 50, padded_batches}};

}  // namespace

}  // namespace turbo::tests
