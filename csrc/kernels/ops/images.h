// Converts images and sequences to the layout that layers/ needs, and checks the settings of their windows.
#pragma once

#include <array>

#include "layers/window_geometry.h"
#include "ops/arguments.h"

namespace turbo {

// A [batch, channels, height, width] tensor in channels-last layout. The batch and the height may be absent.
// If it holds floats, its image only points to them.
class ImageArray {
 public:
  ImageArray(const MaybeQuantized& values, int64_t axes);
  ImageArray(const Tensor& x, double scale, int64_t zero_point, int64_t axes);

  const ImageView& image() const { return image_; }

  // These return the sizes and strides of an output that has the same axes as this image.
  Sizes sizes_for(int64_t channels, int64_t height, int64_t width) const;
  Sizes strides_for(const Sizes& sizes) const;

  // Returns the vertical and horizontal window axes, from settings that have one entry for each spatial axis.
  // The caller sets their output sizes.
  std::array<WindowAxis, 2> windows(const Sizes& taps, const Sizes& stride, const Sizes& padding,
                                    const Sizes& dilation) const;

  // Returns a setting's vertical and horizontal entries. Each must be at least `minimum`, which is also the
  // vertical entry of a sequence.
  std::array<int64_t, 2> per_axis(const Sizes& setting, int64_t minimum, const char* name) const;

 private:
  int64_t axes_;
  Array array_;
  ImageView image_{};
};

// Returns the output size along an axis. With `ceil_mode`, the last window may extend past the padding.
int64_t window_count(const WindowAxis& axis, bool ceil_mode);

}  // namespace turbo
