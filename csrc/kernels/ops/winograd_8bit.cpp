// The op for a convolution by the 8-bit form of Winograd's algorithm.
#include "layers/winograd_8bit.h"

#include "ops/convolution.h"
#include "ops/exported.h"

namespace turbo {

namespace {

Tensor winograd_convolution(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& packed,
                            const Sizes& padding, StringHandle name, double alpha, double beta,
                            std::optional<double> scale, int64_t zero_point,
                            const std::optional<Tensor>& residual, double residual_scale,
                            int64_t residual_zero_point, bool residual_last) {
  const PostOpArguments post_op_arguments{activation_of(name, alpha, beta),
                                          {scale, zero_point},
                                          residual_of(residual, residual_scale, residual_zero_point),
                                          residual_last};
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  constexpr int kOutputStep = kWinograd8Products * kMaxNTile;
  require(shape.bits == 8 && shape.window_axes == 0 && shape.outputs % kOutputStep == 0 &&
              shape.inputs % kWinograd8InputStep == 0,
          "transformed weights are an 8-bit matrix, whose sizes are multiples of ", kOutputStep, " and ",
          kWinograd8InputStep, ".");
  const ImageArray input(x, x_scale, x_zero_point, 2);
  require(input.image().channels == shape.inputs, "the layer takes ", shape.inputs,
          " channels, but x has the sizes ", input.sizes(), ".");
  WindowAxes axes = window_axes(input.image(), {3, 3}, {1, 1}, padding, {1, 1});
  for (WindowAxis& axis : axes) {
    axis.output = window_count(axis, false);
  }
  const WinogradTiling tiling{input.image(), axes[1], axes[2], shape.outputs / kWinograd8Products,
                              kWinograd8Outputs};
  const Sizes sizes = input.sizes_for(tiling.outputs, outputs_of(axes));
  const auto compute = [&](const PostOps& post_ops) {
    convolve(Winograd8Layer{tiling, weights.weights, post_ops});
  };
  return post_op_arguments.run(sizes, input.strides_for(sizes), compute).array.tensor();
}

const ExportedOp kOp("winograd_convolution(" JITQUANT_OPERAND_SCHEMA(
                         "x") ", Tensor packed, int[] padding, " JITQUANT_POST_OPS_SCHEMA ") -> Tensor",
                     overloads<TORCH_BOX(&winograd_convolution), 3>());

}  // namespace

}  // namespace turbo
