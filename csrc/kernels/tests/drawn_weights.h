// Random weights, both packed and as the numbers that they stand for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "layers/weights.h"
#include "tests/trial.h"

namespace turbo::tests {

class DrawnWeights {
 public:
  DrawnWeights(Trial& trial, const WeightShape& shape)
      : shape_(shape), bias_(trial.floats(shape.outputs)), packed_(shape.packed_bytes()) {
    if (shape.bits == 8) {
      draw_8bit(trial);
    } else {
      draw_4bit(trial);
    }
  }

  Weights view() const { return {packed_.data(), static_cast<int64_t>(packed_.size())}; }
  // Its order is [inputs, height, width].
  const double* filter(int64_t output) const { return &reals_[output * shape_.filter_size()]; }
  double bias(int64_t output) const { return bias_[output]; }

 private:
  float spread() const { return 1 / std::sqrt(static_cast<float>(shape_.filter_size())); }

  void draw_8bit(Trial& trial) {
    // Weights of up to 64 pair safely, and take another path on AVX2.
    const int most = trial.one_in(2) ? 64 : 128;
    const auto levels = trial.bytes(shape_.outputs * shape_.filter_size(), -most, std::min(most, 127));
    const auto scale = trial.floats(shape_.outputs, spread() / 200, spread() / 100);
    const auto* signed_levels = reinterpret_cast<const int8_t*>(levels.data());
    pack(shape_, PlainWeights<From>{signed_levels, scale.data(), bias_.data()}, packed_.data());
    for (size_t index = 0; index < levels.size(); ++index) {
      reals_.push_back(signed_levels[index] * double{scale[index / shape_.filter_size()]});
    }

    std::vector<uint8_t> levels_back(levels.size());
    std::vector<float> scale_back(scale.size());
    std::vector<float> bias_back(bias_.size());
    view().unpack(PlainWeights<Into>{reinterpret_cast<int8_t*>(levels_back.data()), scale_back.data(),
                                     bias_back.data()});
    expect(levels_back == levels && scale_back == scale && bias_back == bias_, "the same weights back");
  }

  void draw_4bit(Trial& trial) {
    const int64_t groups = divide_up(shape_.inputs, kGroup);
    const int64_t pairs = divide_up(shape_.inputs, 2);
    const auto levels = trial.bytes(shape_.outputs * pairs);
    const auto scale = to_bfloat16(trial.floats(shape_.outputs * groups, -spread() / 8, spread() / 8));
    const auto zero_point = to_bfloat16(trial.floats(shape_.outputs * groups, 4, 11));
    pack(shape_, PlainWeights4<From>{levels.data(), scale.data(), zero_point.data(), bias_.data()},
         packed_.data());
    for (int64_t output = 0; output < shape_.outputs; ++output) {
      for (int64_t feature = 0; feature < shape_.inputs; ++feature) {
        const int pair = levels[output * pairs + feature / 2];
        const int level = feature % 2 == 0 ? pair % 16 : pair / 16;
        const int64_t group = output * groups + feature / kGroup;
        reals_.push_back((level - from_bfloat16(zero_point[group])) * from_bfloat16(scale[group]));
      }
    }

    std::vector<uint8_t> levels_back(levels.size());
    std::vector<uint16_t> scale_back(scale.size());
    std::vector<uint16_t> zero_point_back(scale.size());
    std::vector<float> bias_back(bias_.size());
    view().unpack(
        PlainWeights4<Into>{levels_back.data(), scale_back.data(), zero_point_back.data(), bias_back.data()});
    // An odd row has half a byte to spare, which is not kept.
    expect(levels_back == levels || shape_.inputs % 2 == 1, "the same levels back");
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
  Reals reals_;
};

}  // namespace turbo::tests
