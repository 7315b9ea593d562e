// Packed weights. One buffer holds a layer's shape, scales, biases, sums and panels, in a layout that
// depends neither on the CPU nor on any input.
#pragma once

#include "layers/threads.h"

namespace turbo {

// Longer filters could overflow a sum of 32 bits.
constexpr int64_t kMostFilterWeights = 65000;

struct WeightShape {
  int64_t bits = 8;
  int64_t outputs = 0;
  // Of one group.
  int64_t inputs = 0;
  int64_t groups = 1;
  int64_t window_axes = 0;
  int64_t height = 1;
  int64_t width = 1;

  // Refuses a shape that cannot be packed.
  void check() const;
  int64_t packed_bytes() const;

  int64_t taps() const { return height * width; }
  int64_t filter_size() const { return taps() * inputs; }
  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs / groups < kPanel; }

  // A depthwise quad holds four taps from one column of the window, or from its row if it has only one.
  int64_t quads_down() const { return divide_up(height, kQuad); }
  int64_t quads_across() const { return height == 1 ? divide_up(width, kQuad) : width; }

  // A bank is groups that share panels. Narrow groups fill a panel together, with zeros for each other's
  // inputs. Depthwise groups are all one bank, in which each channel reads only its own input.
  int64_t groups_per_bank() const;
  int64_t banks() const { return groups / groups_per_bank(); }
  int64_t bank_inputs() const { return is_depthwise() ? 1 : inputs * groups_per_bank(); }
  int64_t bank_size() const { return outputs / banks(); }
  int64_t padded_outputs() const { return banks() * round_up(bank_size(), kPanel); }
  int64_t lines_per_panel() const;
  int64_t summed_taps() const { return is_depthwise() ? 1 : taps(); }
};

// Dense arrays as the file holds them. Levels are [outputs, inputs, height, width].
template <template <class> class Pointer>
struct PlainWeights {
  Pointer<int8_t> levels;
  Pointer<float> scale;
  Pointer<float> bias;
};

// Two levels to a byte, the first in the low half, and two bfloat16 numbers for each group of each output.
template <template <class> class Pointer>
struct PlainWeights4 {
  Pointer<uint8_t> levels;
  Pointer<uint16_t> scale;
  Pointer<uint16_t> zero_point;
  Pointer<float> bias;
};

template <class Element>
using From = const Element*;
template <class Element>
using Into = Element*;

// `packed` has `shape.packed_bytes()` bytes.
void pack(const WeightShape& shape, const PlainWeights<From>& plain, uint8_t* packed);
void pack(const WeightShape& shape, const PlainWeights4<From>& plain, uint8_t* packed);

// A view of a packed buffer.
class Weights {
 public:
  // Refuses a buffer that `pack` cannot have made, so that nothing is ever read outside it.
  Weights(const uint8_t* packed, int64_t bytes);

  const WeightShape& shape() const { return shape_; }
  bool is_pair_safe() const { return first_.is_pair_safe; }

  // Some channels of a bank. The range starts at a multiple of kPanel.
  Panels panels(int64_t bank, Range channels) const;

  void unpack(const PlainWeights<Into>& plain) const;
  void unpack(const PlainWeights4<Into>& plain) const;
  // One output's weights as floats, for a layer with no window and no groups.
  void read_row(int64_t output, float* row) const;

 private:
  WeightShape shape_;
  // The first bank's, with no channels.
  Panels first_;
  int64_t padded_bank_size_;
};

}  // namespace turbo
