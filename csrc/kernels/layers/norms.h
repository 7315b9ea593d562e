// Layer norm and RMS norm over the last axis.
#pragma once

#include "kernels.h"

namespace turbo {

// Normalizes contiguous rows, of which `first` describes the first. Returns false if a row holds NaN or
// infinity.
[[nodiscard]] bool normalize_rows(const NormParams& first, int64_t rows);

}  // namespace turbo
