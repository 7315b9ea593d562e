// What every family of kernels shares: sizes in memory, and the steps that finish a result.
#pragma once

#include <cstdint>

namespace turbo {

constexpr int kCacheLine = 64;
constexpr int kMaxVectorBytes = 64;

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

enum class ActivationKind : uint8_t {
  kNone,
  kClamp,
  kLeakyRelu,
  kElu,
  kSigmoid,
  kHardSigmoid,
  kHardSwish,
  kSilu,
  kTanh,
  kGelu,
  kGeluTanh,
  // This is for a float output that is about to be quantized. No op can name it.
  kLowPrecisionGelu,
};

// An activation function. `alpha` and `beta` are the bounds of kClamp, and `alpha` is also the parameter of
// kLeakyRelu and kElu.
struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  float alpha = 0;
  float beta = 0;
};

// The steps that turn a float value into an element of the output, in the order of these fields. The residual
// and the gate have the layout of the output.
struct Epilogue {
  const void* residual = nullptr;
  bool residual_is_float = false;
  float residual_multiplier = 1;
  Activation activation;
  // If this is set, the activated value is multiplied by it.
  const float* gate = nullptr;
  // If this is true, the residual is added at this point and not before the activation.
  bool residual_last = false;
  // The value becomes `clamp(value * multiplier + addend, output_min, output_max)`. A quantized output is
  // then rounded to the nearest integer.
  float multiplier = 1;
  float addend = 0;
  float output_min = 0;
  float output_max = 0;
  void* output = nullptr;
  bool output_is_float = false;
};

}  // namespace turbo
