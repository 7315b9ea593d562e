// Pooling and resizing. Each makes an output pixel from the input pixels that a row and a column name.
#pragma once

#include <optional>
#include <vector>

#include "layers/tail.h"
#include "layers/windows.h"

namespace turbo {

// The input positions that one output position reads along an axis.
struct Reach {
  Progression positions;
  // In an average, how many positions count.
  int64_t divisor = 1;
  // In a linear resize, the weight of the second position.
  float fraction = 0;

  float weight(int64_t index) const { return index == 0 ? 1 - fraction : fraction; }
};

using Reaches = std::vector<Reach>;

Reaches pooling_reaches(const Axis& axis, bool counts_padding);
Reaches adaptive_reaches(int64_t input, int64_t output);
// As in torch, a `factor` that is given maps positions, in place of the ratio of the sizes.
Reaches nearest_reaches(int64_t input, int64_t output, std::optional<double> factor);
Reaches linear_reaches(int64_t input, int64_t output, std::optional<double> factor, bool aligns_corners);

struct Resampling {
  Image x;
  Reaches down;
  Reaches across;
  Output y;
};

// The result is on the input's grid.
void pool_maxima(const Resampling& task);
void pool_averages(const Resampling& task, std::optional<int64_t> divisor);
void resize(const Resampling& task);

}  // namespace turbo
