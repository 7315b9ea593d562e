// Tests of the KV cache, and of attention that reads one in float16.
#include <algorithm>
#include <cmath>

#include "layers/attention.h"
#include "layers/kv_cache.h"
#include "tests/random_heads.h"

namespace turbo::tests {

namespace {

// A cache in memory of exactly its size.
struct Cache {
  CacheTensor view;
  std::vector<int64_t> memory;

  Cache(const CacheTensor& x, bool is_float16)
      : view(CacheHeader::layout_for(x.sizes), nullptr, is_float16),
        memory(divide_up(CacheHeader::bytes_for(view), 8), -1) {
    view.data = &memory[CacheHeader::kBytes / 8];
    CacheHeader::create(view);
    expect(copy_positions(x, view, 0), "values that fit");
  }

  CacheHeader* header(const CacheTensor& part) {
    return CacheHeader::of(part, memory.data(), CacheHeader::bytes_for(view));
  }
};

double rounded_to_float16(double x) {
  const int exponent = std::max(std::ilogb(x == 0 ? 1 : x), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(x, -exponent)), exponent);
}

void growing(Rng& rng) {
  const HeadSizes sizes{rng.between(1, 2), 2, rng.between(2, 9), rng.channels()};
  RandomHeads x(rng, sizes, true);
  // These reach the subnormal numbers, the ties and the largest values of float16.
  const auto gain = static_cast<int>(rng.pick({-22, -13, 0, 15}));
  for (float& value : x.floats) {
    value = std::ldexp(rng.one_in(2) ? std::round(value * 4096) / 4096 : value, gain);
  }
  Cache cache(x.heads, rng.one_in(2));
  const OutputHeads y(rng, sizes);
  copy_positions(cache.view, {y.heads, y.heads.data, false}, 0);
  Doubles expected;
  for_each_row(sizes, [&](auto... row) {
    for (int64_t pos = 0; pos < sizes[kFeature]; ++pos) {
      expected.push_back(cache.view.is_float16 ? rounded_to_float16(x.at(row..., pos)) : x.at(row..., pos));
    }
  });
  expect_close(y.buffer, expected, 0);

  CacheTensor window = cache.view;
  window.data = window.row(0, 0, 1);
  window.sizes[kPosition] -= 1;
  expect(!cache.header(window)->move_end(window, 65), "no room past the capacity");
  expect(cache.header(window)->move_end(window, 64), "a window at the end to grow");
  expect(!cache.header(cache.view)->move_end(cache.view, 1), "an older view not to grow");
  window.sizes[kHead] = 1;
  expect(cache.header(window) == nullptr || sizes[kHead] == 1, "some of the heads to be no cache");
  x.floats.back() = rng.one_in(2) ? NAN : -65505;
  expect(copy_positions(x.heads, cache.view, 0) != cache.view.is_float16, "an overflow to be seen");
}

// A pass over several positions gives each the bits that it has alone, and those of the widened cache.
void decoding(Rng& rng) {
  const int64_t features = rng.pick({7, 16, 33, 64});
  const int64_t positions = rng.between(1, 8);
  const HeadSizes sizes{1, 2, positions + rng.between(1, 40), features};
  const RandomHeads queries(rng, {1, 2 * rng.between(1, 5), positions, features}, true);
  const Cache keys(RandomHeads(rng, sizes, true).heads, true);
  const Cache values(RandomHeads(rng, sizes, true).heads, true);
  std::vector<uint8_t> visible(positions * sizes[kPosition]);
  for (int64_t query = 0; query < positions; ++query) {
    std::fill_n(&visible[query * sizes[kPosition]], sizes[kPosition] - positions + query + 1, 1);
  }
  AttentionLayer layer;
  layer.queries = queries.heads;
  layer.keys = keys.view;
  layer.values = values.view;
  layer.is_grouped = true;
  layer.bool_mask = {dense_layout(4, {1, 1, positions, sizes[kPosition]}, false), visible.data()};
  const OutputHeads together(rng, queries.heads.sizes);
  expect(layer.broadcast_operands() && layer.run(together.heads), "the pass to be taken");

  const OutputHeads alone(rng, queries.heads.sizes);
  const Cache wide_keys(keys.view, false);
  const Cache wide_values(values.view, false);
  layer.keys = wide_keys.view;
  layer.values = wide_values.view;
  layer.bool_mask = {};
  layer.queries.sizes[kPosition] = 1;
  for (int64_t query = 0; query < positions; ++query) {
    layer.queries.data = queries.heads.row(0, 0, query);
    layer.keys.sizes[kPosition] = layer.values.sizes[kPosition] = sizes[kPosition] - positions + query + 1;
    expect(layer.run({alone.heads, alone.heads.row(0, 0, query)}), "the step to be taken");
  }
  expect_close(together.buffer, {alone.buffer.floats.begin(), alone.buffer.floats.end()}, 0);
}

void reordering(Rng& rng) {
  const HeadSizes sizes{rng.between(1, 6), 2, rng.between(1, 9), rng.channels()};
  const RandomHeads x(rng, sizes, true);
  const Cache cache(x.heads, false);
  std::vector<int64_t> sources(sizes[kBatch]);
  std::generate(sources.begin(), sources.end(), [&] { return rng.between(0, sizes[kBatch] - 1); });
  const int64_t first = rng.between(0, sizes[kPosition]);
  reorder_sequences(cache.view, sources.data(), sizes[kPosition] - first);
  const OutputHeads y(rng, sizes);
  copy_positions(cache.view, {y.heads, y.heads.data, false}, 0);
  Doubles expected;
  for_each_row(sizes, [&](int64_t batch, int64_t head, int64_t position) {
    for (int64_t pos = 0; pos < sizes[kFeature]; ++pos) {
      expected.push_back(x.at(position < first ? batch : sources[batch], head, position, pos));
    }
  });
  expect_close(y.buffer, expected, 0);
}

const Test kTests[] = {
    {"growing_caches", 150, growing}, {"reordering", 60, reordering}, {"decoding", 90, decoding}};

}  // namespace

}  // namespace turbo::tests
