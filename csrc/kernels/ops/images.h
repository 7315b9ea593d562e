// Converts images, sequences and volumes to the layout that layers/ needs, and checks the settings of their
// windows.
#pragma once

#include <array>

#include "layers/window_geometry.h"
#include "ops/arguments.h"

namespace turbo {

// These have an entry for the depth, the height and the width, whichever of those a tensor has.
using PerAxis = std::array<int64_t, 3>;
using WindowAxes = std::array<WindowAxis, 3>;

constexpr PerAxis kOnePixel = {1, 1, 1};

inline PerAxis outputs_of(const WindowAxes& axes) { return {axes[0].output, axes[1].output, axes[2].output}; }

// A [batch, channels, depth, height, width] tensor in channels-last layout. The batch, the depth and the
// height may be absent. If it holds floats, its image only points to them.
class ImageArray {
 public:
  ImageArray(const MaybeQuantized& values, int64_t axes);
  ImageArray(const Tensor& x, double scale, int64_t zero_point, int64_t axes);

  const ImageView& image() const { return image_; }
  const Sizes& sizes() const { return array_.sizes(); }
  PerAxis lengths() const { return {image_.depth, image_.height, image_.width}; }

  // These return the sizes and strides of an output that has the same axes as this image.
  Sizes sizes_for(int64_t channels, const PerAxis& lengths) const;
  Sizes strides_for(const Sizes& sizes) const;

 private:
  int64_t axes_;
  Array array_;
  ImageView image_{};
};

// Returns the strides of a tensor without gaps, in which this axis is the innermost.
Sizes channels_last_strides(const Sizes& sizes, int64_t channel_axis);

// Returns the entries of a setting for this many axes. Each must be at least `minimum`, which is also the
// entry of an absent axis.
PerAxis per_axis(const Sizes& setting, int64_t axes, int64_t minimum, const char* name);

// Returns a window's axes, from settings with as many entries as `taps`. The caller sets their output sizes.
WindowAxes window_axes(const ImageView& x, const Sizes& taps, const Sizes& stride, const Sizes& padding,
                       const Sizes& dilation);

// Returns the output size along an axis. With `ceil_mode`, the last window may extend past the padding.
int64_t window_count(const WindowAxis& axis, bool ceil_mode);

}  // namespace turbo
