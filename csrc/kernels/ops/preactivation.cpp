// The op for a 1x1 convolution with the concatenation, the batch norm and the clamp before it.
#include "layers/preactivation.h"

#include "ops/convolution.h"
#include "ops/exported.h"
#include "ops/images.h"

namespace turbo {

namespace {

Tensor preactivated_convolution(const std::vector<Tensor>& parts, double x_scale, int64_t x_zero_point,
                                const Tensor& gain, const Tensor& bias, double low, double high,
                                double activated_scale, int64_t activated_zero_point, const Tensor& packed,
                                StringHandle name, double alpha, double beta, std::optional<double> scale,
                                int64_t zero_point, const std::optional<Tensor>& residual,
                                double residual_scale, int64_t residual_zero_point, bool residual_last) {
  const PostOpArguments post_op_arguments{activation_of(name, alpha, beta),
                                          {scale, zero_point},
                                          residual_of(residual, residual_scale, residual_zero_point),
                                          residual_last};
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  require(shape.window_axes > 0 && shape.taps() == 1 && shape.groups == 1,
          "this op takes a 1x1 convolution without groups.");
  require(low <= high, "a clamp's limits must be in order, but are ", low, " and ", high, ".");
  std::vector<ImageArray> images;
  std::vector<ChannelPart> rows;
  int64_t channels = 0;
  for (const Tensor& part : parts) {
    // As in torch, an empty 1-d tensor can be concatenated with a tensor of any shape.
    if (part.dim() == 1 && part.numel() == 0) {
      continue;
    }
    require(part.dim() == shape.window_axes + 2, "a part must have ", shape.window_axes + 2, " axes, not ",
            part.dim(), ".");
    const ImageView& image = images.emplace_back(part, x_scale, x_zero_point, shape.window_axes).image();
    Array(part).require_sizes(images[0].sizes_for(image.channels, images[0].lengths()), "a part");
    rows.push_back({image.data, image.channels});
    channels += image.channels;
  }
  require(channels == shape.inputs, "the layer takes ", shape.inputs, " channels, but the parts have ",
          channels, ".");
  const Array gains = Array(gain, kFloat32, "gain").require_sizes({channels}, "gain").contiguous();
  const Array biases = Array(bias, kFloat32, "bias").require_sizes({channels}, "bias").contiguous();
  const QParams activated = qparams_of(activated_scale, activated_zero_point);
  const ImageView& image = images[0].image();
  const Sizes sizes = images[0].sizes_for(shape.outputs, images[0].lengths());
  const auto compute = [&](const PostOps& post_ops) {
    convolve(PreactivatedLayer{rows, image.qparams, image.pixels(), gains.data<float>(), biases.data<float>(),
                               static_cast<float>(low), static_cast<float>(high), activated, weights.weights,
                               post_ops});
  };
  return post_op_arguments.run(sizes, images[0].strides_for(sizes), compute).array.tensor();
}

const ExportedOp kOp(
    "preactivated_convolution(Tensor[] parts, float x_scale, int x_zero_point, Tensor gain, Tensor bias, "
    "float low, float high, float activated_scale, int activated_zero_point, Tensor "
    "packed, " JITQUANT_POST_OPS_SCHEMA ") -> Tensor",
    overloads<TORCH_BOX(&preactivated_convolution), 9>());

}  // namespace

}  // namespace turbo
