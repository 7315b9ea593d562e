// The channel shuffle op.
#include "layers/channel_shuffle.h"

#include "ops/array.h"

namespace turbo {

namespace {

// Returns channels-last strides for the sizes [batch, outer, inner, height, width].
Sizes grouped_strides(const Sizes& sizes) {
  const Sizes strides = contiguous_strides({sizes[0], sizes[3], sizes[4], sizes[1], sizes[2]});
  return {strides[0], strides[3], strides[4], strides[1], strides[2]};
}

// Swaps axes 1 and 2, in a layout where merging them again is a view of a channels-last image.
Tensor shuffle(const Tensor& x) {
  const Array given(x, kUInt8, "x");
  const Sizes& sizes = given.sizes();
  require(given.rank() == 5, "x must be [batch, groups, channels, height, width], but has the sizes ", sizes,
          ".");
  const Array dense = given.with_strides(grouped_strides(sizes));
  const Sizes swapped{sizes[0], sizes[2], sizes[1], sizes[3], sizes[4]};
  const Array y = Array::empty(swapped, kUInt8, grouped_strides(swapped));
  if (y.count() > 0) {
    shuffle_channels(dense.data<uint8_t>(), sizes[0] * sizes[3] * sizes[4], sizes[1], sizes[2],
                     y.data<uint8_t>());
  }
  return y.tensor();
}

const Op kOp("shuffle_channels(Tensor x) -> Tensor", TORCH_BOX(&shuffle));

}  // namespace

}  // namespace turbo
