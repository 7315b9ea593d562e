// Images and sequences as the layers want them, and the windows that slide over them.
#pragma once

#include <array>

#include "layers/windows.h"
#include "ops/arguments.h"

namespace turbo {

// Levels of [batch, channels, height, width] with channels innermost. The batch and the height may be absent.
class ImageArray {
 public:
  ImageArray(const Values& values, int64_t axes);
  ImageArray(const Tensor& x, double scale, int64_t zero_point, int64_t axes);

  const Image& image() const { return image_; }

  // The sizes and strides of a result that lacks the axes that this image lacks.
  Sizes sizes_for(int64_t channels, int64_t height, int64_t width) const;
  Sizes strides_for(const Sizes& sizes) const;

  // The axes down and across, from settings that have an entry for each of this image's. Their outputs are
  // unset.
  std::array<Axis, 2> windows(const Sizes& taps, const Sizes& stride, const Sizes& padding,
                              const Sizes& dilation) const;

  // The entries for down and across. Each must be from `least` up, which also stands in for a missing height.
  std::array<int64_t, 2> per_axis(const Sizes& setting, int64_t least, const char* name) const;

 private:
  int64_t axes_;
  Array array_;
  Image image_{};
};

// How many windows fit. With `rounds_up` the last may overhang.
int64_t window_count(const Axis& axis, bool rounds_up);

}  // namespace turbo
