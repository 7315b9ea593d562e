#include "layers/window_geometry.h"

#include <numeric>

namespace turbo {

namespace {

// Splits a segment whose taps may reach outside the input, at each output where a tap enters or leaves the
// input.
void split_at_borders(const OutputSegment& whole, int64_t input, std::vector<OutputSegment>& segments) {
  const auto first_reaching = [&](int64_t tap, int64_t position) {
    const int64_t distance = position - whole.inputs.first - tap * whole.tap_distance;
    return distance <= 0 ? 0 : divide_up(distance, whole.inputs.step);
  };
  for (int64_t begin = 0, end = 0; begin < whole.outputs.count; begin = end) {
    end = whole.outputs.count;
    int64_t first_tap = 0;
    int64_t taps = 0;
    for (int64_t tap = 0; tap < whole.taps.count; ++tap) {
      const int64_t enters = first_reaching(tap, 0);
      const int64_t leaves = first_reaching(tap, input);
      if (enters > begin) {
        end = std::min(end, enters);
      } else if (leaves > begin) {
        end = std::min(end, leaves);
        first_tap = taps == 0 ? tap : first_tap;
        ++taps;
      }
    }
    const int64_t first_input = whole.inputs[begin] + first_tap * whole.tap_distance;
    segments.push_back({{whole.outputs[begin], end - begin, whole.outputs.step},
                        {whole.taps[first_tap], taps, whole.taps.step},
                        {taps == 0 ? 0 : first_input, end - begin, taps == 0 ? 0 : whole.inputs.step},
                        whole.tap_distance});
  }
}

// In a transposed convolution, the outputs at `phase` plus a multiple of the stride all use the same taps.
OutputSegment phase_of(const WindowAxis& axis, int64_t phase) {
  const int64_t tap_step = axis.stride / std::gcd(axis.stride, axis.dilation);
  int64_t first_tap = 0;
  while (first_tap < axis.taps && (phase + axis.padding - first_tap * axis.dilation) % axis.stride != 0) {
    ++first_tap;
  }
  const int64_t outputs = divide_up(axis.output - phase, axis.stride);
  return {{phase, outputs, axis.stride},
          {first_tap, divide_up(axis.taps - first_tap, tap_step), tap_step},
          {(phase + axis.padding - first_tap * axis.dilation) / axis.stride, outputs, 1},
          -tap_step * axis.dilation / axis.stride};
}

}  // namespace

int square_window_of(const WindowAxis& axis) {
  const auto* found =
      std::find_if(std::begin(kSquareWindows), std::end(kSquareWindows), [&](SquareWindow known) {
        return known.taps == axis.taps && known.stride == axis.stride && axis.dilation == 1 &&
               !axis.is_transposed;
      });
  return found == std::end(kSquareWindows) ? -1 : static_cast<int>(found - kSquareWindows);
}

std::vector<OutputSegment> segments_of(const WindowAxis& axis) {
  std::vector<OutputSegment> segments;
  if (!axis.is_transposed) {
    const StridedRange inputs{-axis.padding, axis.output, axis.stride};
    split_at_borders({{0, axis.output, 1}, {0, axis.taps, 1}, inputs, axis.dilation}, axis.input, segments);
    return segments;
  }
  for (int64_t phase = 0; phase < std::min(axis.stride, axis.output); ++phase) {
    split_at_borders(phase_of(axis, phase), axis.input, segments);
  }
  return segments;
}

}  // namespace turbo
