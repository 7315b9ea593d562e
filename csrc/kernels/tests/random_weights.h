// Random weights, both packed and dequantized.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "layers/packed_weights.h"
#include "tests/harness.h"

namespace turbo::tests {

class RandomWeights {
 public:
  RandomWeights(Rng& rng, const WeightShape& shape)
      : shape_(shape), bias_(rng.floats(shape.outputs)), packed_(shape.packed_bytes()) {
    if (shape.bits == 8) {
      fill_8bit(rng);
    } else {
      fill_4bit(rng);
    }
  }

  PackedWeights view() const { return {packed_.data(), static_cast<int64_t>(packed_.size())}; }
  // A filter's layout is [inputs, height, width].
  const double* filter(int64_t output) const { return &dequantized_[output * shape_.filter_size()]; }
  double bias(int64_t output) const { return bias_[output]; }

 private:
  float spread() const { return 1 / std::sqrt(static_cast<float>(shape_.filter_size())); }

  void fill_8bit(Rng& rng) {
    // Weights up to 64 in magnitude cannot saturate, and take another path on AVX2.
    const int limit = rng.one_in(2) ? 64 : 128;
    const auto quantized = rng.bytes(shape_.outputs * shape_.filter_size(), -limit, std::min(limit, 127));
    const auto scale = rng.floats(shape_.outputs, spread() / 200, spread() / 100);
    const auto* signed_values = reinterpret_cast<const int8_t*>(quantized.data());
    pack(shape_, UnpackedWeights8<ConstPointer>{signed_values, scale.data(), bias_.data()}, packed_.data());
    for (size_t index = 0; index < quantized.size(); ++index) {
      dequantized_.push_back(signed_values[index] * double{scale[index / shape_.filter_size()]});
    }

    std::vector<uint8_t> quantized_back(quantized.size());
    std::vector<float> scale_back(scale.size());
    std::vector<float> bias_back(bias_.size());
    view().unpack(UnpackedWeights8<MutablePointer>{reinterpret_cast<int8_t*>(quantized_back.data()),
                                                   scale_back.data(), bias_back.data()});
    expect(quantized_back == quantized && scale_back == scale && bias_back == bias_, "the same weights back");
  }

  void fill_4bit(Rng& rng) {
    const int64_t groups = divide_up(shape_.inputs, kInt4GroupSize);
    const int64_t pairs = divide_up(shape_.inputs, 2);
    const auto quantized = rng.bytes(shape_.outputs * pairs);
    const auto scale = to_bfloat16(rng.floats(shape_.outputs * groups, -spread() / 8, spread() / 8));
    const auto zero_point = to_bfloat16(rng.floats(shape_.outputs * groups, 4, 11));
    pack(shape_,
         UnpackedWeights4<ConstPointer>{quantized.data(), scale.data(), zero_point.data(), bias_.data()},
         packed_.data());
    for (int64_t output = 0; output < shape_.outputs; ++output) {
      for (int64_t feature = 0; feature < shape_.inputs; ++feature) {
        const int pair = quantized[output * pairs + feature / 2];
        const int nibble = feature % 2 == 0 ? pair % 16 : pair / 16;
        const int64_t group = output * groups + feature / kInt4GroupSize;
        dequantized_.push_back((nibble - from_bfloat16(zero_point[group])) * from_bfloat16(scale[group]));
      }
    }

    std::vector<uint8_t> quantized_back(quantized.size());
    std::vector<uint16_t> scale_back(scale.size());
    std::vector<uint16_t> zero_point_back(scale.size());
    std::vector<float> bias_back(bias_.size());
    view().unpack(UnpackedWeights4<MutablePointer>{quantized_back.data(), scale_back.data(),
                                                   zero_point_back.data(), bias_back.data()});
    // A row of odd length has an unused nibble, which packing drops.
    expect(quantized_back == quantized || shape_.inputs % 2 == 1, "the same quantized values back");
    expect(scale_back == scale && zero_point_back == zero_point && bias_back == bias_,
           "the same groups back");
  }

  static std::vector<uint16_t> to_bfloat16(const std::vector<float>& values) {
    std::vector<uint16_t> halves(values.size());
    for (size_t index = 0; index < values.size(); ++index) {
      uint32_t bits = 0;
      std::memcpy(&bits, &values[index], sizeof bits);
      halves[index] = static_cast<uint16_t>(bits >> 16);
    }
    return halves;
  }

  static double from_bfloat16(uint32_t half) {
    const uint32_t bits = half << 16;
    float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  WeightShape shape_;
  std::vector<float> bias_;
  std::vector<uint8_t> packed_;
  Doubles dequantized_;
};

}  // namespace turbo::tests
