// The dynamically quantized linear op and the embedding op.
#include "layers/dynamic_linear.h"

#include "ops/elementwise.h"
#include "ops/exported.h"

namespace turbo {

namespace {

// A RowTransform, and the array that keeps its factors alive.
struct RowTransformArgument {
  std::optional<Array> factors;
  RowTransform row;

  RowTransformArgument(const std::optional<Tensor>& tensor, bool is_rotated, int64_t features)
      : row{nullptr, is_rotated, features} {
    if (tensor) {
      factors = Array(*tensor, kFloat32, "factors").require_sizes({features}, "factors").contiguous();
      row.factors = factors->data<float>();
    }
  }
};

Tensor dynamic_linear(const Tensor& x, const Tensor& packed, const std::optional<Tensor>& factors,
                      bool is_rotated, StringHandle name, double alpha, double beta, bool is_gated,
                      const std::optional<Tensor>& residual) {
  PostOpArguments post_op_arguments{activation_of(name, alpha, beta), {}, {}, true};
  if (residual) {
    post_op_arguments.residual = {Array(*residual, kFloat32, "residual"), {}};
  }
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  const Array rows = Array(x, kFloat32, "x").contiguous();
  Sizes sizes = weights.result_sizes(rows);
  const RowTransformArgument transform(factors, is_rotated, shape.inputs);
  const auto run_layer = [&](const PostOpArguments& arguments, bool fuses_gate) {
    return arguments.run(sizes, contiguous_strides(sizes), [&](const PostOps& post_ops) {
      run_dynamic_linear({rows.data<float>(), rows.count() / shape.inputs, transform.row, weights.weights,
                          post_ops.activation, fuses_gate, static_cast<const float*>(post_ops.residual.data),
                          static_cast<float*>(post_ops.output.data)});
    });
  };
  if (!is_gated) {
    return run_layer(post_op_arguments, false).array.tensor();
  }
  require(shape.outputs % 2 == 0, "a gated layer needs an even number of outputs, not ", shape.outputs, ".");
  const int64_t half = shape.outputs / 2;
  if (DynamicLinearLayer::can_fuse_gate(shape)) {
    sizes.back() = half;
    return run_layer(post_op_arguments, true).array.tensor();
  }
  const Array both = run_layer({}, false).array;
  const MaybeQuantized gate = elementwise_op({both.narrowed(both.rank() - 1, 0, half), {}}, nullptr, nullptr,
                                             post_op_arguments.activation, {});
  const MaybeQuantized gated{both.narrowed(both.rank() - 1, half, half), {}};
  return elementwise_op(gate, &gated, post_op_arguments.residual ? &*post_op_arguments.residual : nullptr, {},
                        {})
      .array.tensor();
}

Tensor embedding(const Tensor& indices, const Tensor& packed, const std::optional<Tensor>& factors,
                 bool is_rotated) {
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  require(shape.window_axes == 0, "an embedding cannot take the weights of a convolution.");
  const RowTransformArgument transform(factors, is_rotated, shape.inputs);
  const bool is_int32 = Array(indices).dtype() == ScalarType::Int;
  const Tensor long_indices = is_int32 ? torch::stable::to(indices, ScalarType::Long) : indices;
  const Array index_array = Array(long_indices, ScalarType::Long, "indices").contiguous();
  Sizes sizes = index_array.sizes();
  sizes.push_back(shape.inputs);
  const Array rows = Array::empty(sizes, kFloat32);
  run_embedding(weights.weights, transform.row, index_array.data<int64_t>(), index_array.count(),
                rows.data<float>());
  return rows.tensor();
}

const ExportedOp kOps[] = {
    {"dynamic_linear(Tensor x, Tensor packed, Tensor? factors, bool rotated, " JITQUANT_ACTIVATION_SCHEMA
     ", bool gated=False, Tensor? residual=None) -> Tensor",
     overloads<TORCH_BOX(&dynamic_linear), 1>()},
    {"embedding(Tensor indices, Tensor packed, Tensor? factors, bool rotated) -> Tensor",
     overloads<TORCH_BOX(&embedding), 1>()},
};

}  // namespace

}  // namespace turbo
