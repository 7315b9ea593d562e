// The op of a channel shuffle.
#include "layers/shuffle.h"

#include "ops/array.h"

namespace turbo {

namespace {

// The strides of [batch, outer, inner, height, width], with the channels innermost.
Sizes grouped_strides(const Sizes& sizes) {
  const Sizes strides = contiguous_strides({sizes[0], sizes[3], sizes[4], sizes[1], sizes[2]});
  return {strides[0], strides[3], strides[4], strides[1], strides[2]};
}

// Swaps axes 1 and 2, so that the view which joins them again is an image with its channels innermost.
Tensor shuffle(const Tensor& x) {
  const Array given(x, kLevels, "x");
  const Sizes& sizes = given.sizes();
  require(given.rank() == 5, "x must be [batch, groups, channels, height, width], but has the sizes ", sizes,
          ".");
  const Array dense = given.with_strides(grouped_strides(sizes));
  const Sizes swapped{sizes[0], sizes[2], sizes[1], sizes[3], sizes[4]};
  const Array y = Array::empty(swapped, kLevels, grouped_strides(swapped));
  if (y.count() > 0) {
    shuffle_channels(dense.data<uint8_t>(), sizes[0] * sizes[3] * sizes[4], sizes[1], sizes[2],
                     y.data<uint8_t>());
  }
  return y.tensor();
}

const Op kOp("shuffle_channels(Tensor x) -> Tensor", TORCH_BOX(&shuffle));

}  // namespace

}  // namespace turbo
