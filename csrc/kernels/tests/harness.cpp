#include "tests/harness.h"

#include <algorithm>
#include <cmath>

namespace turbo::tests {

double Buffer::dequantized(int64_t index) const {
  return is_float ? floats[index] : (quantized[index] - qparams.zero_point) * double{qparams.scale};
}

int64_t Rng::between(int64_t low, int64_t high) {
  state_ = state_ * 6364136223846793005U + 1442695040888963407U;
  const uint64_t mixed = (state_ ^ state_ >> 29) * 0x9E3779B97F4A7C15U >> 32;
  return low + static_cast<int64_t>(mixed) % (high - low + 1);
}

int64_t Rng::pick(std::initializer_list<int64_t> choices) {
  return choices.begin()[between(0, static_cast<int64_t>(choices.size()) - 1)];
}

float Rng::uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(between(0, 1 << 20)) * 0x1p-20F;
}

int64_t Rng::channels() {
  return pick({1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 50, 63, 64, 65, 80, 130});
}

Activation Rng::activation() {
  const auto last = static_cast<int64_t>(one_in(2) ? ActivationKind::kClamp : ActivationKind::kGeluTanh);
  return {static_cast<ActivationKind>(between(0, last)), uniform(-1, .5F), uniform(.5F, 3)};
}

std::vector<uint8_t> Rng::bytes(int64_t count, int low, int high) {
  const bool is_extreme = one_in(5);
  std::vector<uint8_t> values(count);
  for (uint8_t& value : values) {
    value = static_cast<uint8_t>(is_extreme ? pick({low, high}) : between(low, high));
  }
  return values;
}

std::vector<float> Rng::floats(int64_t count, float low, float high) {
  std::vector<float> values(count);
  for (float& value : values) {
    value = uniform(low, high);
  }
  return values;
}

Buffer Rng::buffer(int64_t count, bool is_float) {
  if (is_float) {
    return {floats(count), {}, true, {}};
  }
  const QParams qparams{uniform(.01F, .03F), static_cast<int>(pick({0, 128, 255, between(0, 255)}))};
  return {{}, bytes(count), false, qparams};
}

double activated(double x, const Activation& activation) {
  const double alpha = activation.alpha;
  switch (activation.kind) {
    case ActivationKind::kNone:
      return x;
    case ActivationKind::kClamp:
      return std::clamp<double>(x, alpha, activation.beta);
    case ActivationKind::kLeakyRelu:
      return x > 0 ? x : alpha * x;
    case ActivationKind::kElu:
      return x > 0 ? x : alpha * std::expm1(x);
    case ActivationKind::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case ActivationKind::kHardSigmoid:
      return std::clamp(x + 3, 0., 6.) / 6;
    case ActivationKind::kHardSwish:
      return x * std::clamp(x + 3, 0., 6.) / 6;
    case ActivationKind::kSilu:
      return x / (1 + std::exp(-x));
    case ActivationKind::kTanh:
      return std::tanh(x);
    case ActivationKind::kGelu:
    case ActivationKind::kLowPrecisionGelu:
      return x * std::erfc(-x / std::sqrt(2.)) / 2;
    case ActivationKind::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + .044715 * x * x * x))) / 2;
  }
  return NAN;
}

}  // namespace turbo::tests
