#include "layers/windows.h"

#include <numeric>

namespace turbo {

namespace {

// Cuts a segment, whose taps may still reach outside the input, wherever a tap enters or leaves it.
void cut(const Segment& whole, int64_t input, std::vector<Segment>& segments) {
  const auto first_reaching = [&](int64_t tap, int64_t position) {
    const int64_t distance = position - whole.sources.first - tap * whole.tap_distance;
    return distance <= 0 ? 0 : divide_up(distance, whole.sources.step);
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
    const int64_t source = whole.sources[begin] + first_tap * whole.tap_distance;
    segments.push_back({{whole.outputs[begin], end - begin, whole.outputs.step},
                        {whole.taps[first_tap], taps, whole.taps.step},
                        {taps == 0 ? 0 : source, end - begin, taps == 0 ? 0 : whole.sources.step},
                        whole.tap_distance});
  }
}

// The outputs of a transposed window that are a whole number of strides from `phase` use the same taps.
Segment phase_of(const Axis& axis, int64_t phase) {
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

std::vector<Segment> segments_of(const Axis& axis) {
  std::vector<Segment> segments;
  if (!axis.is_transposed) {
    const Progression sources{-axis.padding, axis.output, axis.stride};
    cut({{0, axis.output, 1}, {0, axis.taps, 1}, sources, axis.dilation}, axis.input, segments);
    return segments;
  }
  for (int64_t phase = 0; phase < std::min(axis.stride, axis.output); ++phase) {
    cut(phase_of(axis, phase), axis.input, segments);
  }
  return segments;
}

}  // namespace turbo
