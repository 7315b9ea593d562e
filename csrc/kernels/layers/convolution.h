// Convolutions of levels. A linear layer is the pointwise convolution of an image of one row.
#pragma once

#include "layers/means.h"
#include "layers/tail.h"
#include "layers/weights.h"
#include "layers/windows.h"

namespace turbo {

// A factor for each channel of each image, and the grid on which the products are rounded.
struct Gate {
  const float* factors = nullptr;
  Grid grid;
};

struct Convolution {
  Image x;
  Axis down;
  Axis across;
  Weights weights;
  Tail tail;
  // Only for a pointwise layer with no groups.
  Gate gate;
  // If set, these receive the result's levels as they are written.
  ChannelSums* sums = nullptr;

  int64_t output_pixels() const { return x.batch * down.output * across.output; }
};

void convolve(const Convolution& layer);

// What `convolve` calls for depthwise weights.
void convolve_depthwise(const Convolution& layer);

// What that tries first. It gives false, and does nothing, unless the window is one of kSquareWindows.
bool convolve_by_sliding(const Convolution& layer);

}  // namespace turbo
