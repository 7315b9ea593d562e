#include "ops/arguments.h"

#include <cfloat>
#include <cmath>
#include <string_view>

namespace turbo {

std::string take_text(StringHandle handle) {
  const char* characters = nullptr;
  size_t length = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  std::string text(characters, length);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

Activation activation_of(StringHandle name, double alpha, double beta) {
  static constexpr std::pair<std::string_view, Curve> kCurves[] = {
      {"none", Curve::kNone},
      {"clamp", Curve::kClamp},
      {"leaky_relu", Curve::kLeakyRelu},
      {"elu", Curve::kElu},
      {"sigmoid", Curve::kSigmoid},
      {"hardsigmoid", Curve::kHardSigmoid},
      {"hardswish", Curve::kHardSwish},
      {"silu", Curve::kSilu},
      {"tanh", Curve::kTanh},
      {"gelu", Curve::kGelu},
      {"gelu_tanh", Curve::kGeluTanh},
  };
  const std::string text = take_text(name);
  require(!std::isnan(alpha) && !std::isnan(beta), "an activation's alpha and beta must be numbers.");
  if (text == "relu") {
    return {Curve::kClamp, 0, INFINITY};
  }
  for (const auto& [known, curve] : kCurves) {
    if (text == known) {
      return {curve, static_cast<float>(alpha), static_cast<float>(beta)};
    }
  }
  refuse("there is no activation named \"", text, "\".");
}

Grid grid_of(double scale, int64_t zero_point) {
  require(scale >= FLT_MIN && scale <= FLT_MAX, "a scale must be a positive float32, not ", scale, ".");
  require(zero_point >= 0 && zero_point <= UINT8_MAX, "a zero point is from 0 to 255, not ", zero_point, ".");
  return {static_cast<float>(scale), static_cast<int>(zero_point)};
}

Values values_of(const Tensor& tensor, double scale, int64_t zero_point, const char* name) {
  Array array(tensor);
  if (array.dtype() == kFloats) {
    return {std::move(array), {}};
  }
  if (array.dtype() != kLevels) {
    refuse(name, " must have the dtype Byte or Float, but has ", toString(array.dtype()), ".");
  }
  return {std::move(array), grid_of(scale, zero_point)};
}

Wanted::Wanted(std::optional<double> scale, int64_t zero_point) {
  if (scale) {
    grid_ = grid_of(*scale, zero_point);
  }
}

Values Wanted::make(const Sizes& sizes, const Sizes& strides) const {
  return {Array::empty(sizes, grid_ ? kLevels : kFloats, strides), grid_.value_or(Grid{})};
}

Packed::Packed(const Tensor& tensor)
    : bytes(Array(tensor, kLevels, "packed").contiguous()), weights(bytes.data<uint8_t>(), bytes.count()) {}

Sizes Packed::result_sizes(const Array& rows) const {
  const WeightShape& shape = weights.shape();
  require(shape.window_axes == 0, "a linear layer cannot take the weights of a convolution.");
  Sizes sizes = rows.sizes();
  require(!sizes.empty() && sizes.back() == shape.inputs, "the layer takes ", shape.inputs,
          " features, but x has the sizes ", sizes, ".");
  sizes.back() = shape.outputs;
  return sizes;
}

}  // namespace turbo
