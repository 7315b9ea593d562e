// Allocates packed weights. Kernels read them from end to end, which is a third faster from huge pages.
#pragma once

#include "ops/array.h"

namespace turbo {

// Returns an uninitialized uint8 vector. Most packs are smaller than a huge page, so they are carved out of
// shared slabs. Each pack returns its own pages to the system when it is freed.
Array empty_pack(int64_t bytes);

}  // namespace turbo
