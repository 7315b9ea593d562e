// Pointwise arithmetic on checked values, for the ops that need it besides their own.
#pragma once

#include "ops/arguments.h"

namespace turbo {

// `activation(x * factor + addend)`, with broadcasting. The last two may be null.
Values combined(const Values& x, const Values* factor, const Values* addend, const Activation& activation,
                const Wanted& wanted);

// How a layer's sums become its result.
struct Ending {
  Activation activation;
  Wanted wanted;
  std::optional<Values> residual;
  bool residual_last = false;

  // Makes a result of these sizes and strides by `compute(tail)`. A residual of other sizes is added after.
  Values run(const Sizes& sizes, const Sizes& strides, const std::function<void(const Tail&)>& compute) const;
};

}  // namespace turbo
