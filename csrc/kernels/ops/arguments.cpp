#include "ops/arguments.h"

#include <cfloat>
#include <cmath>

namespace turbo {

std::string take_string(StringHandle handle) {
  const char* characters = nullptr;
  size_t length = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  std::string text(characters, length);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

Activation activation_of(StringHandle name, double alpha, double beta) {
  return activation_of(take_string(name), alpha, beta);
}

Activation activation_of(std::string_view text, double alpha, double beta) {
  static constexpr std::pair<std::string_view, ActivationKind> kKinds[] = {
      {"none", ActivationKind::kNone},
      {"clamp", ActivationKind::kClamp},
      {"leaky_relu", ActivationKind::kLeakyRelu},
      {"elu", ActivationKind::kElu},
      {"sigmoid", ActivationKind::kSigmoid},
      {"hardsigmoid", ActivationKind::kHardSigmoid},
      {"hardswish", ActivationKind::kHardSwish},
      {"silu", ActivationKind::kSilu},
      {"tanh", ActivationKind::kTanh},
      {"gelu", ActivationKind::kGelu},
      {"gelu_tanh", ActivationKind::kGeluTanh},
  };
  require(!std::isnan(alpha) && !std::isnan(beta), "an activation's alpha and beta must be numbers.");
  if (text == "relu") {
    return {ActivationKind::kClamp, 0, INFINITY};
  }
  for (const auto& [known, kind] : kKinds) {
    if (text == known) {
      return {kind, static_cast<float>(alpha), static_cast<float>(beta)};
    }
  }
  throw_invalid_argument("there is no activation named \"", text, "\".");
}

QParams qparams_of(double scale, int64_t zero_point) {
  require(scale >= FLT_MIN && scale <= FLT_MAX, "a scale must be a positive float32, not ", scale, ".");
  require(zero_point >= 0 && zero_point <= UINT8_MAX, "a zero point is from 0 to 255, not ", zero_point, ".");
  return {static_cast<float>(scale), static_cast<int>(zero_point)};
}

MaybeQuantized values_of(const Tensor& tensor, double scale, int64_t zero_point, const char* name) {
  Array array(tensor);
  if (array.dtype() == kFloat32) {
    return {std::move(array), {}};
  }
  if (array.dtype() != kUInt8) {
    throw_invalid_argument(name, " must have the dtype Byte or Float, but has ", toString(array.dtype()),
                           ".");
  }
  return {std::move(array), qparams_of(scale, zero_point)};
}

OutputSpec::OutputSpec(std::optional<double> scale, int64_t zero_point) {
  if (scale) {
    qparams_ = qparams_of(*scale, zero_point);
  }
}

MaybeQuantized OutputSpec::make(const Sizes& sizes, const Sizes& strides) const {
  return {Array::empty(sizes, qparams_ ? kUInt8 : kFloat32, strides), qparams_.value_or(QParams{})};
}

PackedArgument::PackedArgument(const Tensor& tensor)
    : bytes(Array(tensor, kUInt8, "packed").contiguous()), weights(bytes.data<uint8_t>(), bytes.count()) {}

Sizes PackedArgument::weight_sizes() const {
  const WeightShape& shape = weights.shape();
  Sizes sizes = {shape.outputs, shape.inputs, shape.depth, shape.height / std::max(shape.depth, 1),
                 shape.width};
  sizes.erase(sizes.begin() + 2, sizes.end() - shape.window_axes);
  return sizes;
}

Sizes PackedArgument::result_sizes(const Array& rows) const {
  const WeightShape& shape = weights.shape();
  require(shape.window_axes == 0, "a linear layer cannot take the weights of a convolution.");
  Sizes sizes = rows.sizes();
  require(!sizes.empty() && sizes.back() == shape.inputs, "the layer takes ", shape.inputs,
          " features, but x has the sizes ", sizes, ".");
  sizes.back() = shape.outputs;
  return sizes;
}

}  // namespace turbo
