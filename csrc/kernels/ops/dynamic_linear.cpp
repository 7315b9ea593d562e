// The ops of layers that take floats or indices.
#include "layers/dynamic_linear.h"

#include "ops/pointwise.h"

namespace turbo {

namespace {

// A RowTransform, with the factors that it points to.
struct Transform {
  std::optional<Array> factors;
  RowTransform row;

  Transform(const std::optional<Tensor>& tensor, bool is_rotated, int64_t features)
      : row{nullptr, is_rotated, features} {
    if (tensor) {
      factors = Array(*tensor, kFloats, "factors").require_sizes({features}, "factors").contiguous();
      row.factors = factors->data<float>();
    }
  }
};

Tensor dynamic_linear(const Tensor& x, const Tensor& packed, const std::optional<Tensor>& factors,
                      bool is_rotated, StringHandle name, double alpha, double beta, bool is_gated,
                      const std::optional<Tensor>& residual) {
  Ending ending{activation_of(name, alpha, beta), {}, {}, true};
  if (residual) {
    ending.residual = {Array(*residual, kFloats, "residual"), {}};
  }
  const Packed weights(packed);
  const WeightShape& shape = weights.weights.shape();
  const Array rows = Array(x, kFloats, "x").contiguous();
  Sizes sizes = weights.result_sizes(rows);
  const Transform transform(factors, is_rotated, shape.inputs);
  const auto multiply = [&](const Ending& how, bool gates) {
    return how.run(sizes, contiguous_strides(sizes), [&](const Tail& tail) {
      multiply_dynamically({rows.data<float>(), rows.count() / shape.inputs, transform.row, weights.weights,
                            tail.activation, gates, static_cast<const float*>(tail.residual.data),
                            static_cast<float*>(tail.output.data)});
    });
  };
  if (!is_gated) {
    return multiply(ending, false).array.tensor();
  }
  require(shape.outputs % 2 == 0, "a gated layer needs an even number of outputs, not ", shape.outputs, ".");
  const int64_t half = shape.outputs / 2;
  if (DynamicLinear::can_gate(shape)) {
    sizes.back() = half;
    return multiply(ending, true).array.tensor();
  }
  const Array both = multiply({}, false).array;
  const Values gate =
      combined({both.narrowed(both.rank() - 1, 0, half), {}}, nullptr, nullptr, ending.activation, {});
  const Values gated{both.narrowed(both.rank() - 1, half, half), {}};
  return combined(gate, &gated, ending.residual ? &*ending.residual : nullptr, {}, {}).array.tensor();
}

Tensor embedding(const Tensor& indices, const Tensor& packed, const std::optional<Tensor>& factors,
                 bool is_rotated) {
  const Packed table(packed);
  const WeightShape& shape = table.weights.shape();
  require(shape.window_axes == 0, "a table cannot be the weights of a convolution.");
  const Transform transform(factors, is_rotated, shape.inputs);
  const bool is_narrow = Array(indices).dtype() == ScalarType::Int;
  const Tensor wide = is_narrow ? torch::stable::to(indices, ScalarType::Long) : indices;
  const Array places = Array(wide, ScalarType::Long, "indices").contiguous();
  Sizes sizes = places.sizes();
  sizes.push_back(shape.inputs);
  const Array rows = Array::empty(sizes, kFloats);
  look_up_rows(table.weights, transform.row, places.data<int64_t>(), places.count(), rows.data<float>());
  return rows.tensor();
}

const Op kOps[] = {
    {"dynamic_linear(Tensor x, Tensor packed, Tensor? factors, bool rotated, " JITQUANT_ACTIVATION_SCHEMA
     ", bool gated=False, Tensor? residual=None) -> Tensor",
     TORCH_BOX(&dynamic_linear)},
    {"embedding(Tensor indices, Tensor packed, Tensor? factors, bool rotated) -> Tensor",
     TORCH_BOX(&embedding)},
};

}  // namespace

}  // namespace turbo
