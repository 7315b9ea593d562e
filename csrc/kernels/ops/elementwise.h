// Elementwise arithmetic on checked arguments. The convolution and linear ops use it for what they cannot
// fuse.
#pragma once

#include "ops/arguments.h"

namespace turbo {

// Returns `activation(x * factor + addend)`, with broadcasting. The factor and the addend may be null.
MaybeQuantized elementwise_op(const MaybeQuantized& x, const MaybeQuantized* factor,
                              const MaybeQuantized* addend, const Activation& activation,
                              const OutputSpec& output_spec);

// Concatenates at least one part.
MaybeQuantized cat_op(std::vector<MaybeQuantized> parts, int64_t dim, const QParams& qparams);

// The arguments of an op that describe its post-ops.
struct PostOpArguments {
  Activation activation;
  OutputSpec output_spec;
  std::optional<MaybeQuantized> residual;
  bool residual_last = false;

  // Allocates an output with these sizes and strides, and calls `compute(post_ops)` to fill it. A residual
  // that needs broadcasting is added in a separate pass.
  MaybeQuantized run(const Sizes& sizes, const Sizes& strides,
                     const std::function<void(const PostOps&)>& compute) const;
};

}  // namespace turbo
