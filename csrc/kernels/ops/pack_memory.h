// Where packed weights live. They are read from end to end, which is a third faster from huge pages.
#pragma once

#include "ops/array.h"

namespace turbo {

// A new vector of bytes. Most packs are smaller than a huge page, so they share slabs, each of which is
// freed with its last pack.
Array empty_pack(int64_t bytes);

}  // namespace turbo
