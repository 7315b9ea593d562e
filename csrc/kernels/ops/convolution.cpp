// The statically quantized convolution and linear ops.
#include "ops/convolution.h"

#include "layers/convolution.h"
#include "ops/exported.h"

namespace turbo {

namespace {

Tensor linear(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& packed, StringHandle name,
              double alpha, double beta, std::optional<double> scale, int64_t zero_point,
              const std::optional<Tensor>& residual, double residual_scale, int64_t residual_zero_point,
              bool residual_last) {
  const PostOpArguments post_op_arguments{activation_of(name, alpha, beta),
                                          {scale, zero_point},
                                          residual_of(residual, residual_scale, residual_zero_point),
                                          residual_last};
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  require(shape.bits == 8, "linear needs 8-bit weights.");
  const Array rows = Array(x, kUInt8, "x").contiguous();
  const Sizes sizes = weights.result_sizes(rows);
  const int64_t count = rows.count() / shape.inputs;
  const ImageView image{rows.data<uint8_t>(), qparams_of(x_scale, x_zero_point), 1, 1, count, shape.inputs};
  const auto compute = [&](const PostOps& post_ops) {
    convolve({image, {}, {count, count}, weights.weights, post_ops, {}});
  };
  return post_op_arguments.run(sizes, contiguous_strides(sizes), compute).array.tensor();
}

bool is_all(const Sizes& setting, int64_t value) {
  return std::all_of(setting.begin(), setting.end(), [=](int64_t entry) { return entry == value; });
}

// Returns whether a gate has one factor for each channel of each image.
bool is_per_channel_gate(const Array& gate, const Array& x, int64_t axes) {
  Sizes sizes = x.sizes();
  std::fill(sizes.end() - std::min(axes, x.rank()), sizes.end(), 1);
  return gate.sizes() == sizes;
}

// Sums an output that the convolution did not sum as it wrote it.
void add_all(const ImageView& y, ChannelSums& sums) {
  ChannelSums::ThreadSums shard(&sums);
  for (int64_t offset = 0; offset < y.pixels() * y.channels; offset += y.channels) {
    shard.add(&offset, 1, {0, y.channels});
  }
}

template <bool kWithMean>
auto convolution(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& packed,
                 const Sizes& stride, const Sizes& padding, const Sizes& dilation,
                 const std::optional<Sizes>& output_padding, StringHandle name, double alpha, double beta,
                 std::optional<double> scale, int64_t zero_point, const std::optional<Tensor>& residual,
                 double residual_scale, int64_t residual_zero_point, bool residual_last,
                 const std::optional<Tensor>& gate, double gated_scale, int64_t gated_zero_point)
    -> std::conditional_t<kWithMean, std::tuple<Tensor, Tensor>, Tensor> {
  const PostOpArguments post_op_arguments{activation_of(name, alpha, beta),
                                          {scale, zero_point},
                                          residual_of(residual, residual_scale, residual_zero_point),
                                          residual_last};
  require(!kWithMean || scale.has_value(),
          "convolution_with_mean gives a quantized tensor, so it needs a scale.");
  const PackedArgument weights(packed);
  const WeightShape& shape = convolution_shape(weights);

  MaybeQuantized quantized{Array(x, kUInt8, "x"), qparams_of(x_scale, x_zero_point)};
  std::optional<Array> factors;
  ChannelGate channel_gate;
  if (gate) {
    const MaybeQuantized given{Array(*gate, kFloat32, "gate"), {}};
    const QParams gated_qparams = qparams_of(gated_scale, gated_zero_point);
    const bool is_pointwise = shape.taps() == 1 && is_all(stride, 1) && is_all(padding, 0) && !output_padding;
    if (is_pointwise && shape.groups == 1 &&
        is_per_channel_gate(given.array, quantized.array, shape.window_axes)) {
      factors = given.array.contiguous();
      channel_gate = {factors->data<float>(), gated_qparams};
    } else {
      quantized = elementwise_op(quantized, &given, nullptr, {}, OutputSpec(gated_qparams));
    }
  }

  const ImageArray input(quantized, shape.window_axes);
  const auto axes = checked_windows(input.image(), weights, stride, padding, dilation, output_padding);
  const Sizes sizes = input.sizes_for(shape.outputs, outputs_of(axes));

  std::optional<ChannelSums> sums;
  const MaybeQuantized y =
      post_op_arguments.run(sizes, input.strides_for(sizes), [&](const PostOps& post_ops) {
        if (kWithMean && !post_ops.output.is_float) {
          sums.emplace(ImageView{static_cast<uint8_t*>(post_ops.output.data), post_ops.output.qparams,
                                 input.image().batch, axes[1].output, axes[2].output, shape.outputs,
                                 axes[0].output});
        }
        convolve({input.image(), axes[1], axes[2], weights.weights, post_ops, channel_gate,
                  sums ? &*sums : nullptr, axes[0]});
      });
  if constexpr (kWithMean) {
    const ImageArray result(y, shape.window_axes);
    if (!sums) {
      add_all(result.image(), sums.emplace(result.image()));
    }
    const Sizes mean_sizes = result.sizes_for(result.image().channels, kOnePixel);
    const Array means = Array::empty(mean_sizes, kFloat32, result.strides_for(mean_sizes));
    sums->write_means(means.data<float>());
    return {y.array.tensor(), means.tensor()};
  } else {
    return y.array.tensor();
  }
}

#define JITQUANT_CONVOLUTION_SCHEMA                                       \
  JITQUANT_OPERAND_SCHEMA("x")                                            \
  ", Tensor packed, int[] stride, int[] padding, int[] dilation, int[]? " \
  "output_padding, " JITQUANT_POST_OPS_SCHEMA                             \
  ", Tensor? gate=None, float gated_scale=1., int gated_zero_point=0"

const ExportedOp kOps[] = {
    {"linear(" JITQUANT_OPERAND_SCHEMA("x") ", Tensor packed, " JITQUANT_POST_OPS_SCHEMA ") -> Tensor",
     overloads<TORCH_BOX(&linear), 3>()},
    {"convolution(" JITQUANT_CONVOLUTION_SCHEMA ") -> Tensor",
     overloads<TORCH_BOX(&convolution<false>), 3>()},
    {"convolution_with_mean(" JITQUANT_CONVOLUTION_SCHEMA ") -> (Tensor, Tensor)",
     overloads<TORCH_BOX(&convolution<true>), 3>()},
};

}  // namespace

std::optional<MaybeQuantized> residual_of(const std::optional<Tensor>& residual, double scale,
                                          int64_t zero_point) {
  return residual ? std::optional(values_of(*residual, scale, zero_point, "residual")) : std::nullopt;
}

const WeightShape& convolution_shape(const PackedArgument& weights) {
  const WeightShape& shape = weights.weights.shape();
  require(shape.window_axes > 0, "a convolution cannot take the weights of a linear layer.");
  return shape;
}

WindowAxes checked_windows(const ImageView& x, const PackedArgument& weights, const Sizes& stride,
                           const Sizes& padding, const Sizes& dilation,
                           const std::optional<Sizes>& output_padding) {
  const WeightShape& shape = weights.weights.shape();
  require(x.channels == shape.groups * shape.inputs, "the layer takes ", shape.groups * shape.inputs,
          " channels, but x has ", x.channels, ".");
  const Sizes sizes = weights.weight_sizes();
  WindowAxes axes = window_axes(x, {sizes.begin() + 2, sizes.end()}, stride, padding, dilation);
  for (size_t index = 0; index < axes.size(); ++index) {
    WindowAxis& axis = axes[index];
    if (!output_padding) {
      axis.output = window_count(axis, false);
      continue;
    }
    const int64_t extra = per_axis(*output_padding, shape.window_axes, 0, "output_padding")[index];
    require(extra < std::max(axis.stride, axis.dilation),
            "output_padding must be under the stride or the dilation.");
    axis.is_transposed = true;
    axis.output = (axis.input - 1) * axis.stride - 2 * axis.padding + axis.dilated_size() + extra;
    require(axis.output > 0, "an input of size ", axis.input, " is too small for a padding of ", axis.padding,
            ".");
  }
  return axes;
}

Array convolution_op(const MaybeQuantized& x, const PackedArgument& weights, const Sizes& stride,
                     const Sizes& padding, const Sizes& dilation, const PostOpArguments& post_op_arguments) {
  const WeightShape& shape = convolution_shape(weights);
  const ImageArray input(x, shape.window_axes);
  const auto axes = checked_windows(input.image(), weights, stride, padding, dilation, std::nullopt);
  const Sizes sizes = input.sizes_for(shape.outputs, outputs_of(axes));
  const auto compute = [&](const PostOps& post_ops) {
    convolve({input.image(), axes[1], axes[2], weights.weights, post_ops, {}, nullptr, axes[0]});
  };
  return post_op_arguments.run(sizes, input.strides_for(sizes), compute).array;
}

}  // namespace turbo
