// Allocates large results from a pool, to which they return when torch frees them.
#pragma once

#include <optional>

#include "layers/require.h"
#include "ops/torch.h"

namespace turbo {

// Returns an uninitialized tensor, or nothing if it is too small or too large for the pool. The strides must
// leave no gaps.
std::optional<Tensor> pooled_tensor(const Sizes& sizes, const Sizes& strides, ScalarType dtype);

}  // namespace turbo
