// The geometry of a convolution's or a pool's window along one axis.
#pragma once

#include <vector>

#include "layers/threads.h"

namespace turbo {

// `input` and `output` are the sizes along the axis, and `taps` is what torch calls the kernel size.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  bool is_transposed = false;

  int64_t dilated_size() const { return (taps - 1) * dilation + 1; }

  // Returns the input position that a tap reads for an output position, or -1 if it reads none.
  int64_t input_index(int64_t position, int64_t tap) const {
    int64_t found = position * stride + tap * dilation - padding;
    if (is_transposed) {
      const int64_t stretched = position + padding - tap * dilation;
      found = stretched % stride == 0 ? stretched / stride : -1;
    }
    return tap < taps && found >= 0 && found < input ? found : -1;
  }
};

// Returns the input positions that some outputs read, of which some may be in the padding.
inline Range inputs_of(const WindowAxis& axis, Range outputs) {
  const int64_t first = outputs.begin * axis.stride - axis.padding;
  return {first, first + (outputs.size() - 1) * axis.stride + axis.dilated_size()};
}

inline Range without_padding(const WindowAxis& axis, Range inputs) {
  return {std::clamp<int64_t>(inputs.begin, 0, axis.input), std::clamp<int64_t>(inputs.end, 0, axis.input)};
}

// Returns the index in kSquareWindows of the window that is like this one along its axis, or -1.
int square_window_of(const WindowAxis& axis);

struct StridedRange {
  int64_t first;
  int64_t count;
  int64_t step;

  int64_t operator[](int64_t index) const { return first + index * step; }
};

// Output positions whose windows have the same taps inside the input. A kernel skips the other taps, and so
// never reads padding.
struct OutputSegment {
  StridedRange outputs;
  StridedRange taps;
  // `inputs` holds the position that the first tap reads for each output. Each later tap reads `tap_distance`
  // further on.
  StridedRange inputs;
  int64_t tap_distance;
};

// Splits an axis so that each output position is in exactly one segment.
std::vector<OutputSegment> segments_of(const WindowAxis& axis);

}  // namespace turbo
