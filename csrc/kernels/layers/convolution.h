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
  WindowAxis depth{};

  int64_t output_slices() const { return x.batch * depth.output; }
  int64_t output_pixels() const { return output_slices() * vertical.output * horizontal.output; }
  bool is_flat() const { return weights.shape().window_axes < 3; }
};

void convolve(const ConvolutionLayer& layer);

// `convolve` calls this for most layers.
void convolve_by_gemm(const ConvolutionLayer& layer);

// `convolve` calls this for depthwise weights.
void convolve_depthwise(const ConvolutionLayer& layer);

// `convolve_depthwise` tries this first. It returns false and does nothing unless the window is in
// kSquareWindows.
bool try_depthwise_sliding(const ConvolutionLayer& layer);

// `convolve` tries Winograd's algorithm on a layer that suits it, if that is faster. The bits are the same.
bool suits_winograd(const ConvolutionLayer& layer);
bool winograd_is_faster(const ConvolutionLayer& layer);
// This returns false and does nothing if the weights are too large for exact sums.
bool try_winograd(const ConvolutionLayer& layer);

}  // namespace turbo
