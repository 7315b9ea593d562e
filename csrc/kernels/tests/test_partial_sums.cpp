// Tests that a GEMM of dynamically quantized rows is exact where sums of 16 bits are near their limit.
#include <numeric>

#include "layers/dynamic_linear.h"
#include "tests/harness.h"

namespace turbo::tests {

namespace {

// Most inputs and weights are small enough for AVX2 to choose one of its chunks. Patches of large ones, whose
// products all have one sign, come after the rows and channels that it chooses by.
void partial_sums(Rng& rng) {
  const int64_t rows = rng.between(10, 17);
  const WeightShape shape{8, rng.pick({17, 24, 32, 41}), rng.pick({16, 24, 33, 70, 100, 192, 290})};
  const auto spread = static_cast<int>(rng.pick({20, 48, 56, 64}));
  std::vector<float> x(rows * shape.inputs);
  std::vector<int8_t> weights(shape.outputs * shape.inputs);
  std::generate(x.begin(), x.end(), [&] { return rng.between(-spread, spread); });
  std::generate(weights.begin(), weights.end(), [&] { return rng.between(-spread, spread); });
  for (int patch = 0; patch < 6; ++patch) {
    float* const row = &x[rng.between(9, rows - 1) * shape.inputs];
    int8_t* const filter = &weights[rng.between(kNR, shape.outputs - 1) * shape.inputs];
    // Eight, twelve or sixteen of these products are just within 16 bits or just beyond them.
    const int64_t weight = rng.pick({16, 17, 21, 22, 32, 33, 64, 127});
    const int64_t input = rng.pick({-127, 127, -64, 64});
    const int64_t first = 2 * rng.between(0, shape.inputs / 2);
    for (int64_t pos = first; pos < std::min(shape.inputs, first + 64); ++pos) {
      // Two large weights are pair-safe if their signs differ.
      const int64_t sign = weight > 64 && pos % 2 == 1 ? -1 : 1;
      row[pos] = static_cast<float>(sign * input);
      filter[pos] = static_cast<int8_t>(sign * weight);
    }
  }
  Doubles expected;
  for (int64_t row = 0; row < rows; ++row) {
    // This makes the row's scale 1.
    x[row * shape.inputs] = 127;
    for (int64_t output = 0; output < shape.outputs; ++output) {
      const int8_t* filter = &weights[output * shape.inputs];
      expected.push_back(std::inner_product(filter, filter + shape.inputs, &x[row * shape.inputs], 0.));
    }
  }
  const std::vector<float> ones(shape.outputs, 1);
  const std::vector<float> zeros(shape.outputs);
  std::vector<uint8_t> packed(shape.packed_bytes());
  pack(shape, UnpackedWeights8<ConstPointer>{weights.data(), ones.data(), zeros.data()}, packed.data());
  const PackedWeights view(packed.data(), shape.packed_bytes());
  expect(view.is_pair_safe(), "pair-safe weights");
  Buffer y = rng.buffer(rows * shape.outputs, true);
  run_dynamic_linear(
      {x.data(), rows, {nullptr, false, shape.inputs}, view, {}, false, nullptr, y.floats.data()});
  expect_close(y, expected, 0);
}

const Test kTests[] = {{"partial_sums", 150, partial_sums}};

}  // namespace

}  // namespace turbo::tests
