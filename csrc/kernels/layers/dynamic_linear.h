// Linear layers that take and return floats and quantize each row dynamically, and embeddings that use the
// same packed weights.
#pragma once

#include "layers/packed_weights.h"
#include "layers/post_ops.h"

namespace turbo {

// All matrices are contiguous. The output is `activation(linear(norm(x))) + residual`.
struct DynamicLinearLayer {
  const float* x;
  int64_t rows;
  RowTransform transform;
  PackedWeights weights;
  Activation activation;
  // If this is true, the activated first half of the outputs is multiplied by the second half, as in SwiGLU.
  // It requires `can_fuse_gate`.
  bool is_gated;
  const float* residual;
  float* y;
  // If this is set, it gives the norm's weight, bias and settings.
  const NormParams* norm = nullptr;

  int64_t outputs() const { return weights.shape().outputs / (is_gated ? 2 : 1); }
  static bool can_fuse_gate(const WeightShape& shape) { return shape.outputs % (2 * kNR) == 0; }
};

void run_dynamic_linear(const DynamicLinearLayer& layer);

// Runs two layers, of which the second reads the output of the first. It ignores `hidden.y` and `last.x`: the
// rows between the layers go through scratch memory, a block at a time. As those rows are quantized at once,
// a GELU between the layers has low precision.
void run_feed_forward(DynamicLinearLayer hidden, DynamicLinearLayer last);

// Checks the indices, and writes the dequantized rows of the weights at them. It undoes the transform that
// was folded into the weights.
void run_embedding(const PackedWeights& weights, const RowTransform& transform, const int64_t* indices,
                   int64_t count, float* rows);

}  // namespace turbo
