// Convolutions of quantized images. A linear layer runs as a 1x1 convolution of an image with one row.
#pragma once

#include "layers/channel_sums.h"
#include "layers/packed_weights.h"
#include "layers/post_ops.h"
#include "layers/window_geometry.h"

namespace turbo {

// The gate of a squeeze-and-excite block. The input is multiplied by one factor for each channel of each
// image, and is then requantized with `qparams`.
struct ChannelGate {
  const float* factors = nullptr;
  QParams qparams;
};

struct ConvolutionLayer {
  ImageView x;
  WindowAxis vertical;
  WindowAxis horizontal;
  PackedWeights weights;
  PostOps post_ops;
  // Only a 1x1 convolution without groups may have a gate.
  ChannelGate gate;
  // If this is set, the quantized output is added to it as it is written.
  ChannelSums* sums = nullptr;

  int64_t output_pixels() const { return x.batch * vertical.output * horizontal.output; }
};

void convolve(const ConvolutionLayer& layer);

// `convolve` calls this for depthwise weights.
void convolve_depthwise(const ConvolutionLayer& layer);

// `convolve_depthwise` tries this first. It returns false and does nothing unless the window is in
// kSquareWindows.
bool try_depthwise_sliding(const ConvolutionLayer& layer);

}  // namespace turbo
