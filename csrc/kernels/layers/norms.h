// Layer norm and RMS norm over the last axis.
#pragma once

#include "kernels.h"

namespace turbo {

// Normalizes dense rows, of which `first` describes the first. Gives false if one holds NaN or infinity.
[[nodiscard]] bool normalize_rows(const Normalization& first, int64_t rows);

}  // namespace turbo
