// A 1x1 convolution after a concatenation, a batch norm and a clamp, as in a DenseNet. The input is joined
// and requantized a block of rows at a time, so neither step writes a whole tensor.
#pragma once

#include <vector>

#include "layers/packed_weights.h"
#include "layers/post_ops.h"

namespace turbo {

// Contiguous rows of quantized values.
struct ChannelPart {
  const uint8_t* data;
  int64_t channels;
};

struct PreactivatedLayer {
  // All the parts have these qparams, and a row for each pixel.
  std::vector<ChannelPart> parts;
  QParams qparams;
  int64_t pixels;
  // Each channel becomes `clamp(x * gain + bias, low, high)`, which is quantized with `activated`.
  const float* gain;
  const float* bias;
  float low;
  float high;
  QParams activated;
  PackedWeights weights;
  PostOps post_ops;
};

void convolve(const PreactivatedLayer& layer);

}  // namespace turbo
