// Where a sliding window meets its input, along one axis.
#pragma once

#include <vector>

#include "layers/threads.h"

namespace turbo {

struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  bool is_transposed = false;

  int64_t span() const { return (taps - 1) * dilation + 1; }

  // The input position that a tap reads for an output position, or -1 if there is none.
  int64_t source(int64_t position, int64_t tap) const {
    int64_t found = position * stride + tap * dilation - padding;
    if (is_transposed) {
      const int64_t stretched = position + padding - tap * dilation;
      found = stretched % stride == 0 ? stretched / stride : -1;
    }
    return tap < taps && found >= 0 && found < input ? found : -1;
  }
};

struct Progression {
  int64_t first;
  int64_t count;
  int64_t step;

  int64_t operator[](int64_t index) const { return first + index * step; }
};

// Output positions at which the same taps meet the input, so that padding never needs to be read.
struct Segment {
  Progression outputs;
  Progression taps;
  // What the first of those taps reads at each output, and how much further each other tap reads.
  Progression sources;
  int64_t tap_distance;
};

// Every output position is in one of these.
std::vector<Segment> segments_of(const Axis& axis);

}  // namespace turbo
