// Elementwise ops and copies, on tensors of any rank and strides.
#pragma once

#include "layers/post_ops.h"
#include "layers/require.h"

namespace turbo {

// There is one stride, in elements, for each axis of the output. It is 0 where the input is broadcast.
struct StridedInput {
  InputView values;
  Sizes strides;
};

// The output is `activation(x * factor + addend)`. A factor or an addend whose data is null is skipped.
struct ElementwiseLayer {
  Sizes sizes;
  StridedInput x;
  StridedInput factor;
  StridedInput addend;
  Activation activation;
  OutputView y;
  Sizes y_strides;
};

void run_elementwise(const ElementwiseLayer& layer);

// Copies elements of 1, 2, 4 or 8 bytes.
void copy_elements(const Sizes& sizes, int64_t element_bytes, const void* src, const Sizes& src_strides,
                   void* dst, const Sizes& dst_strides);

int64_t element_count(const Sizes& sizes);

// Returns strides without gaps that order the axes in memory as the strides `like` do.
Sizes dense_strides(const Sizes& sizes, const Sizes& like);

}  // namespace turbo
