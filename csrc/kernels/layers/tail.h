// What a layer reads and writes, and how its values get from the one to the other.
#pragma once

#include "kernels.h"

namespace turbo {

struct Grid {
  float scale = 1;
  int zero_point = 0;

  bool operator==(const Grid& other) const { return scale == other.scale && zero_point == other.zero_point; }
};

// Floats, or levels on a grid.
struct Input {
  const void* data = nullptr;
  bool is_float = false;
  Grid grid;
};

struct Output {
  void* data = nullptr;
  bool is_float = false;
  Grid grid;
};

// A dense batch of images, with channels innermost. A sequence is an image of one row.
struct Image {
  const uint8_t* levels;
  Grid grid;
  int64_t batch;
  int64_t height;
  int64_t width;
  int64_t channels;

  int64_t pixels() const { return batch * height * width; }
  const uint8_t* end() const { return levels + pixels() * channels; }
};

// The result is `activation(value + residual)`, or with `residual_last` `activation(value) + residual`.
// A residual is laid out like the output.
struct Tail {
  Activation activation;
  Output output;
  Input residual;
  bool residual_last = false;
};

Finish finish_of(const Activation& activation, const Output& output);

// A product of levels on this grid, which still lacks its spans and panels.
Product product_of(const Grid& input, const Tail& tail);

}  // namespace turbo
