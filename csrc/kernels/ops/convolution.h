// A convolution on checked arguments, for the ops that quantize its input themselves.
#pragma once

#include "ops/elementwise.h"

#define JITQUANT_POST_OPS_SCHEMA                                                                             \
  JITQUANT_ACTIVATION_SCHEMA ", " JITQUANT_OUTPUT_SCHEMA                                                     \
                             ", Tensor? residual=None, float residual_scale=1., int residual_zero_point=0, " \
                             "bool residual_last=False"

namespace turbo {

Array convolution_op(const MaybeQuantized& x, const PackedArgument& weights, const Sizes& stride,
                     const Sizes& padding, const Sizes& dilation, const PostOpArguments& post_op_arguments);

// Returns a layer's residual argument with its qparams, if there is one.
std::optional<MaybeQuantized> residual_of(const std::optional<Tensor>& residual, double scale,
                                          int64_t zero_point);

}  // namespace turbo
