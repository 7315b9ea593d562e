// Appends to a KV cache, for the ops that do so.
#pragma once

#include "ops/float_operands.h"

namespace turbo {

// Returns the longer cache, or nothing if the operands do not fit each other. An empty cache becomes float16
// if `may_narrow` is true. It changes to float32 for good at a value that does not fit.
MaybeTensor appended_in_place(Tensor& cache, const HeadTensor<const float>& x, bool may_narrow);

}  // namespace turbo
