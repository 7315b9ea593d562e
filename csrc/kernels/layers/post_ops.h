// The ops that are fused after a layer, and their translation into a kernel's epilogue.
#pragma once

#include "kernels.h"
#include "layers/tensor_views.h"

namespace turbo {

// The output is `activation(value + residual)`, or `activation(value) + residual` if `residual_last` is true.
// The residual has the layout of the output.
struct PostOps {
  Activation activation;
  OutputView output;
  InputView residual;
  bool residual_last = false;
};

Epilogue make_epilogue(const Activation& activation, const OutputView& output);

// Returns the GEMM parameters for an input with these qparams. The caller fills in the M blocks and the
// weights.
GemmParams make_gemm_params(const QParams& input, const PostOps& post_ops);

}  // namespace turbo
