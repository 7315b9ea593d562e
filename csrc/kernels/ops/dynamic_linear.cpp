// The dynamically quantized linear ops and the embedding op.
#include "layers/dynamic_linear.h"

#include "ops/elementwise.h"
#include "ops/exported.h"

namespace turbo {

namespace {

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

// Computes `linear(hidden(norm(x))) + residual`, as `normalize` and `dynamic_linear` do. It has a norm if it
// has an `eps`, and a hidden layer if it has a `hidden_packed`. The activation and the gate are those of the
// hidden layer.
Tensor linear_block(const Tensor& x, const Tensor& packed, const std::optional<Tensor>& factors,
                    bool is_rotated, const std::optional<Tensor>& residual, std::optional<double> eps,
                    bool is_centred, const std::optional<Tensor>& norm_weight,
                    const std::optional<Tensor>& norm_bias, const std::optional<Tensor>& hidden_packed,
                    const std::optional<Tensor>& hidden_factors, bool is_hidden_rotated, StringHandle name,
                    double alpha, double beta, bool is_gated) {
  const Activation activation = activation_of(name, alpha, beta);
  require(eps || !(norm_weight || norm_bias), "a norm's weight and bias need an eps.");
  require(hidden_packed ||
              !(hidden_factors || is_hidden_rotated || is_gated || activation.kind != ActivationKind::kNone),
          "a hidden layer's settings need its weights.");
  PostOpArguments post_op_arguments{{}, {}, {}, true};
  if (residual) {
    post_op_arguments.residual = {Array(*residual, kFloat32, "residual"), {}};
  }
  const PackedArgument last(packed);
  const PackedArgument first = hidden_packed ? PackedArgument(*hidden_packed) : last;
  const WeightShape& first_shape = first.weights.shape();
  const WeightShape& last_shape = last.weights.shape();
  const Array rows = Array(x, kFloat32, "x").contiguous();
  Sizes sizes = first.result_sizes(rows);
  sizes.back() = last_shape.outputs;
  require(!is_gated || DynamicLinearLayer::can_fuse_gate(first_shape),
          "a gated hidden layer needs a multiple of ", 2 * kNR, " outputs, not ", first_shape.outputs, ".");
  const int64_t width = hidden_packed ? first_shape.outputs / (is_gated ? 2 : 1) : first_shape.inputs;
  require(last_shape.window_axes == 0 && last_shape.inputs == width,
          "the last layer must be a linear one of ", width, " inputs, but its weights have the sizes ",
          last.weight_sizes(), ".");
  const VectorArgument weight(norm_weight, first_shape.inputs, "norm_weight");
  const VectorArgument bias(norm_bias, first_shape.inputs, "norm_bias");
  const RowTransformArgument hidden_transform(hidden_factors, is_hidden_rotated, first_shape.inputs);
  const RowTransformArgument transform(factors, is_rotated, width);
  NormParams norm{};
  norm.weight = weight.data();
  norm.bias = bias.data();
  norm.features = first_shape.inputs;
  norm.eps = static_cast<float>(eps.value_or(0));
  norm.is_centred = is_centred;
  const auto compute = [&](const PostOps& post_ops) {
    DynamicLinearLayer layer{rows.data<float>(),
                             rows.count() / first_shape.inputs,
                             transform.row,
                             last.weights,
                             {},
                             false,
                             static_cast<const float*>(post_ops.residual.data),
                             static_cast<float*>(post_ops.output.data)};
    if (!hidden_packed) {
      layer.norm = eps ? &norm : nullptr;
      return run_dynamic_linear(layer);
    }
    run_feed_forward({layer.x, layer.rows, hidden_transform.row, first.weights, activation, is_gated, nullptr,
                      nullptr, eps ? &norm : nullptr},
                     layer);
  };
  return post_op_arguments.run(sizes, contiguous_strides(sizes), compute).array.tensor();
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
    {"linear_block(Tensor x, Tensor packed, Tensor? factors, bool rotated, Tensor? residual, float? eps, "
     "bool is_centred, Tensor? norm_weight, Tensor? norm_bias, Tensor? hidden_packed, Tensor? "
     "hidden_factors, "
     "bool hidden_rotated, " JITQUANT_ACTIVATION_SCHEMA ", bool gated) -> Tensor",
     overloads<TORCH_BOX(&linear_block), 1>()},
    {"embedding(Tensor indices, Tensor packed, Tensor? factors, bool rotated) -> Tensor",
     overloads<TORCH_BOX(&embedding), 1>()},
};

}  // namespace

}  // namespace turbo
