// Checks and converts the arguments that many ops have in common.
#pragma once

#include <optional>
#include <string_view>

#include "layers/packed_weights.h"
#include "ops/array.h"

// These are pieces of op schemas.
#define JITQUANT_OPERAND_SCHEMA(name) "Tensor " name ", float " name "_scale, int " name "_zero_point"
#define JITQUANT_ACTIVATION_SCHEMA "str activation, float alpha, float beta"
#define JITQUANT_OUTPUT_SCHEMA "float? scale, int zero_point"

namespace turbo {

// Returns the text of a string handle, and frees the handle. Ops take handles because torch leaks the
// std::string that it would otherwise create.
std::string take_string(StringHandle handle);

Activation activation_of(std::string_view text, double alpha, double beta);
Activation activation_of(StringHandle name, double alpha, double beta);

QParams qparams_of(double scale, int64_t zero_point);

// A float tensor, or a quantized one with its qparams.
struct MaybeQuantized {
  Array array;
  QParams qparams;

  InputView input() const { return {array.data(), array.dtype() == kFloat32, qparams}; }
  OutputView output() const { return {array.data(), array.dtype() == kFloat32, qparams}; }
};

// Throws unless the tensor is uint8 or float32.
MaybeQuantized values_of(const Tensor& tensor, double scale, int64_t zero_point, const char* name);

// The kind of output that an op must return: quantized if it has qparams, and float otherwise.
class OutputSpec {
 public:
  OutputSpec() = default;
  explicit OutputSpec(const QParams& qparams) : qparams_(qparams) {}
  OutputSpec(std::optional<double> scale, int64_t zero_point);

  MaybeQuantized make(const Sizes& sizes, const Sizes& strides) const;

 private:
  std::optional<QParams> qparams_;
};

// A tensor of packed weights, and a view of it that is valid while this object lives.
struct PackedArgument {
  Array bytes;
  PackedWeights weights;

  explicit PackedArgument(const Tensor& tensor);

  // Returns the outputs, the inputs of one group, and the size of the window along each of its axes.
  Sizes weight_sizes() const;

  // Returns the sizes of a linear layer's output. Throws if the weights are a convolution's, or if the rows
  // have the wrong number of features.
  Sizes result_sizes(const Array& rows) const;
};

// An optional float for each feature, and the array that keeps them alive.
struct VectorArgument {
  std::optional<Array> array;

  VectorArgument(const std::optional<Tensor>& tensor, int64_t features, const char* name) {
    if (tensor) {
      array = Array(*tensor, kFloat32, name).require_sizes({features}, name).contiguous();
    }
  }

  const float* data() const { return array ? array->data<float>() : nullptr; }
};

// A RowTransform, and the array that keeps its factors alive.
struct RowTransformArgument {
  VectorArgument factors;
  RowTransform row;

  RowTransformArgument(const std::optional<Tensor>& tensor, bool is_rotated, int64_t features)
      : factors(tensor, features, "factors"), row{factors.data(), is_rotated, features} {}
};

}  // namespace turbo
