// Views of the tensors that a layer reads and writes.
#pragma once

#include <cstdint>

namespace turbo {

struct QParams {
  float scale = 1;
  int zero_point = 0;

  bool operator==(const QParams& other) const {
    return scale == other.scale && zero_point == other.zero_point;
  }
};

// Floats, or quantized values with their qparams.
struct InputView {
  const void* data = nullptr;
  bool is_float = false;
  QParams qparams;
};

struct OutputView {
  void* data = nullptr;
  bool is_float = false;
  QParams qparams;
};

// A quantized batch of images in contiguous NHWC layout. A sequence is an image with one row, and a volume is
// an image with several slices.
struct ImageView {
  const uint8_t* data;
  QParams qparams;
  int64_t batch;
  int64_t height;
  int64_t width;
  int64_t channels;
  int64_t depth = 1;

  int64_t image_pixels() const { return depth * height * width; }
  int64_t pixels() const { return batch * image_pixels(); }
  const uint8_t* end() const { return data + pixels() * channels; }
};

}  // namespace turbo
