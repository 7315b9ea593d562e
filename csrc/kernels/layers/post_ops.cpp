#include "layers/post_ops.h"

#include <algorithm>
#include <cmath>

namespace turbo {

Epilogue make_epilogue(const Activation& activation, const OutputView& output) {
  Epilogue epilogue;
  epilogue.activation = activation;
  epilogue.output = output.data;
  epilogue.output_is_float = output.is_float;
  epilogue.output_min = output.is_float ? -INFINITY : 0;
  epilogue.output_max = output.is_float ? INFINITY : 255;
  if (!output.is_float) {
    epilogue.multiplier = 1 / output.qparams.scale;
    epilogue.addend = static_cast<float>(output.qparams.zero_point);
  }
  return epilogue;
}

namespace {

// The output is clamped to its range anyway, so a clamp activation folds into those bounds.
void fold_clamp(Epilogue& epilogue) {
  const auto limit = [&](float value) {
    return std::clamp(value * epilogue.multiplier + epilogue.addend, epilogue.output_min,
                      epilogue.output_max);
  };
  const float low = limit(epilogue.activation.alpha);
  epilogue.output_max = limit(epilogue.activation.beta);
  epilogue.output_min = low;
  epilogue.activation = {};
}

// If there is no activation function, the output's qparams fold into the scales and the biases.
void fold_output_qparams(GemmParams& gemm) {
  Epilogue& epilogue = gemm.epilogue;
  gemm.scale_multiplier *= epilogue.multiplier;
  gemm.bias_multiplier = epilogue.multiplier;
  gemm.bias_addend = epilogue.addend;
  epilogue.residual_multiplier *= epilogue.multiplier;
  epilogue.multiplier = 1;
  epilogue.addend = 0;
}

}  // namespace

GemmParams make_gemm_params(const QParams& input, const PostOps& post_ops) {
  GemmParams gemm{};
  gemm.zero_point = input.zero_point;
  gemm.scale_multiplier = input.scale;
  gemm.bias_multiplier = 1;

  Epilogue& epilogue = gemm.epilogue = make_epilogue(post_ops.activation, post_ops.output);
  const InputView& residual = post_ops.residual;
  const QParams residual_qparams = residual.is_float ? QParams{} : residual.qparams;
  if (residual.data != nullptr) {
    epilogue.residual = residual.data;
    epilogue.residual_is_float = residual.is_float;
    epilogue.residual_multiplier = residual_qparams.scale;
    epilogue.residual_last = post_ops.residual_last && post_ops.activation.kind != ActivationKind::kNone;
  }
  if (epilogue.activation.kind == ActivationKind::kClamp && !epilogue.residual_last) {
    fold_clamp(epilogue);
  }
  if (epilogue.activation.kind == ActivationKind::kNone) {
    fold_output_qparams(gemm);
  }
  if (residual.data != nullptr) {
    const float residual_zero =
        epilogue.residual_multiplier * static_cast<float>(residual_qparams.zero_point);
    if (epilogue.residual_last) {
      epilogue.addend -= residual_zero * epilogue.multiplier;
    } else {
      gemm.bias_addend -= residual_zero;
    }
  }
  return gemm;
}

}  // namespace turbo
