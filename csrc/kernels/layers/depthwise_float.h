// Depthwise convolution in floats. A quantized 1x1 convolution may come first, as in an inverted residual
// block. Its result, which is the block's widest tensor, then never leaves the cache.
#pragma once

#include "layers/packed_weights.h"
#include "layers/post_ops.h"
#include "layers/window_geometry.h"

namespace turbo {

struct FloatDepthwiseLayer {
  // This is in contiguous NHWC layout. It must be quantized if there is an expansion.
  InputView x;
  int64_t batch;
  WindowAxis vertical;
  WindowAxis horizontal;
  int64_t channels;
  // The weights are [vertical taps, horizontal taps, channels].
  const float* weights;
  const float* bias;
  Activation activation;
  OutputView output;
  // If this is set, it receives the [batch, channels] means of the output, which must be floats.
  float* means = nullptr;
  // These are the weights of the 1x1 convolution, if there is one. Its inputs must be whole K groups.
  const PackedWeights* expansion = nullptr;
  Activation expansion_activation;
};

void convolve(const FloatDepthwiseLayer& layer);

}  // namespace turbo
