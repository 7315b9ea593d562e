// Packed weights. One buffer holds a layer's shape, scales, biases, weight sums and NR blocks. Its layout
// does not depend on the CPU or on any input.
#pragma once

#include "layers/threads.h"

namespace turbo {

// The most weights that one output channel may have, which is the K of its GEMM. An input minus its zero
// point is at most 255 in magnitude and a weight is at most 128, so K up to 65,793 cannot overflow an int32
// accumulator. The limit is a round number below that.
constexpr int64_t kMaxFilterSize = 65000;
static_assert(kMaxFilterSize * 255 * 128 <= INT32_MAX);

struct WeightShape {
  int64_t bits = 8;
  int64_t outputs = 0;
  // This counts the input channels of one group.
  int64_t inputs = 0;
  int64_t groups = 1;
  // This is 0 for a linear layer, and from 1 to 3 for a convolution.
  int32_t window_axes = 0;
  // This is 0 unless the window has three axes. `height` then counts the rows of all its slices.
  int32_t depth = 0;
  int64_t height = 1;
  int64_t width = 1;

  // Throws if weights of this shape cannot be packed.
  void check() const;
  int64_t packed_bytes() const;

  int64_t taps() const { return height * width; }
  int64_t filter_size() const { return taps() * inputs; }
  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs / groups < kNR; }

  // A depthwise K group holds four taps from one column of the window. If the window has only one row, it
  // holds four taps from that row.
  int64_t vertical_k_groups() const { return divide_up(height, kKR); }
  int64_t horizontal_k_groups() const { return height == 1 ? divide_up(width, kKR) : width; }

  // A merged group is one or more convolution groups that run as one GEMM. Groups with few outputs share an
  // NR block, with zero weights for each other's inputs. A depthwise layer is one merged group, in which each
  // channel reads only its own input.
  int64_t groups_to_merge() const;
  int64_t merged_groups() const { return groups / groups_to_merge(); }
  int64_t merged_group_inputs() const { return is_depthwise() ? 1 : inputs * groups_to_merge(); }
  int64_t merged_group_outputs() const { return outputs / merged_groups(); }
  int64_t padded_outputs() const { return merged_groups() * round_up(merged_group_outputs(), kNR); }
  int64_t packed_rows_per_block() const;
  int64_t summed_taps() const { return is_depthwise() ? 1 : taps(); }
};

// 8-bit weights as a saved model holds them. The arrays are contiguous, and `quantized` is [outputs, inputs,
// height, width].
template <template <class> class Pointer>
struct UnpackedWeights8 {
  Pointer<int8_t> quantized;
  Pointer<float> scale;
  Pointer<float> bias;
};

// 4-bit weights as a saved model holds them. Each byte has two values, with the first in the low nibble. Each
// quantization group of each output has a scale and a zero point in bfloat16.
template <template <class> class Pointer>
struct UnpackedWeights4 {
  Pointer<uint8_t> quantized;
  Pointer<uint16_t> scale;
  Pointer<uint16_t> zero_point;
  Pointer<float> bias;
};

template <class Element>
using ConstPointer = const Element*;
template <class Element>
using MutablePointer = Element*;

// `packed` must have room for `shape.packed_bytes()` bytes.
void pack(const WeightShape& shape, const UnpackedWeights8<ConstPointer>& unpacked, uint8_t* packed);
void pack(const WeightShape& shape, const UnpackedWeights4<ConstPointer>& unpacked, uint8_t* packed);

// A view of a packed buffer.
class PackedWeights {
 public:
  // Throws unless the buffer's header and length agree, so that no kernel reads outside it.
  PackedWeights(const uint8_t* packed, int64_t bytes);

  const WeightShape& shape() const { return shape_; }
  bool is_pair_safe() const { return first_group_.is_pair_safe; }

  // Returns the weights of some channels of a merged group. The range must start at a multiple of kNR.
  NrBlocks nr_blocks(int64_t merged_group, Range channels) const;

  void unpack(const UnpackedWeights8<MutablePointer>& unpacked) const;
  void unpack(const UnpackedWeights4<MutablePointer>& unpacked) const;
  // Dequantizes the weights of one output of a linear layer.
  void read_row(int64_t output, float* row) const;

 private:
  WeightShape shape_;
  // This points to the first merged group. Its channel count is 0.
  NrBlocks first_group_;
  int64_t padded_group_outputs_;
};

}  // namespace turbo
