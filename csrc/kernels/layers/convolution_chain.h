// Convolutions in a row, of which the first may read several images joined along their channels. A large
// image goes through all of them a band of rows at a time, so the tensors between them stay in the cache. The
// bits are those of the separate layers.
#pragma once

#include "layers/convolution.h"

namespace turbo {

// No axis is transposed, and each window reads at least one row of its input.
struct ChainedLayer {
  QParams input_qparams;
  WindowAxis vertical;
  WindowAxis horizontal;
  PackedWeights weights;
  Activation activation;
};

struct ConvolutionChain {
  // These differ only in their channels and their qparams.
  std::vector<ImageView> parts;
  std::vector<ChainedLayer> layers;
  // These are the last layer's, in place of its activation.
  PostOps post_ops;
};

// Returns how many rows of the output to compute at once. That is all of them if the image is small.
int64_t band_height_of(const ConvolutionChain& chain);

void convolve(const ConvolutionChain& chain, int64_t band_height);

}  // namespace turbo
