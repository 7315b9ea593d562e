// What the ops that run a convolution have in common.
#pragma once

#include "ops/elementwise.h"
#include "ops/images.h"

#define JITQUANT_RESIDUAL_SCHEMA \
  "Tensor? residual=None, float residual_scale=1., int residual_zero_point=0, bool residual_last=False"
#define JITQUANT_POST_OPS_SCHEMA \
  JITQUANT_ACTIVATION_SCHEMA ", " JITQUANT_OUTPUT_SCHEMA ", " JITQUANT_RESIDUAL_SCHEMA

namespace turbo {

// Throws if the weights are those of a linear layer.
const WeightShape& convolution_shape(const PackedArgument& weights);

// Returns the window's axes with their output sizes. Only a transposed convolution has an `output_padding`.
WindowAxes checked_windows(const ImageView& x, const PackedArgument& weights, const Sizes& stride,
                           const Sizes& padding, const Sizes& dilation,
                           const std::optional<Sizes>& output_padding);

Array convolution_op(const MaybeQuantized& x, const PackedArgument& weights, const Sizes& stride,
                     const Sizes& padding, const Sizes& dilation, const PostOpArguments& post_op_arguments);

// Returns a layer's residual argument with its qparams, if there is one.
std::optional<MaybeQuantized> residual_of(const std::optional<Tensor>& residual, double scale,
                                          int64_t zero_point);

}  // namespace turbo
