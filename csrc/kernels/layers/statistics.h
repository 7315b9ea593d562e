// Statistics of floats. None depends on the threads, or on the other images of a batch.
#pragma once

#include <vector>

#include "kernels.h"

namespace turbo {

Extremes extremes_of(const float* x, int64_t count);

// Floats in contiguous [batch, pixels, channels] layout.
struct FloatImages {
  const float* data;
  int64_t batch;
  int64_t pixels;
  int64_t channels;
};

// Writes [batch, channels] means.
void write_channel_means(const FloatImages& x, float* means);

// A group norm is `x * gain + bias`, with a gain and a bias for each channel of each image.
struct GroupNorm {
  int64_t groups;
  // Either of these may be null.
  const float* weight;
  const float* bias;
  double eps;

  // Writes [batch, channels] gains and biases.
  void write_affine(const FloatImages& x, float* gains, float* biases) const;
};

}  // namespace turbo
