// Pooling and resizing. Both compute an output pixel from a box of input pixels, which is given by one
// window along each axis.
#pragma once

#include <optional>
#include <vector>

#include "layers/post_ops.h"
#include "layers/window_geometry.h"

namespace turbo {

// The input positions that one output position reads along an axis.
struct InputWindow {
  StridedRange positions;
  // An average divides by the product of the axes' divisors.
  int64_t divisor = 1;
  // A linear resize gives this weight to the second position.
  float fraction = 0;

  float weight(int64_t index) const { return index == 0 ? 1 - fraction : fraction; }
};

using InputWindows = std::vector<InputWindow>;

InputWindows pooling_windows(const WindowAxis& axis, bool count_include_pad);
InputWindows adaptive_windows(int64_t input, int64_t output);
// As in torch, a scale `factor` that is given maps the positions, in place of the ratio of the sizes.
InputWindows nearest_windows(int64_t input, int64_t output, std::optional<double> factor);
InputWindows linear_windows(int64_t input, int64_t output, std::optional<double> factor, bool align_corners);

struct PoolResizeLayer {
  ImageView x;
  InputWindows vertical;
  InputWindows horizontal;
  OutputView y;
  InputWindows depth = {{{0, 1, 1}}};
};

// The output of a max pool has the qparams of its input. If it is floats, so is the input.
void run_max_pool(const PoolResizeLayer& given);
void run_avg_pool(const PoolResizeLayer& layer, std::optional<int64_t> divisor);
void run_resize(const PoolResizeLayer& layer);

}  // namespace turbo
