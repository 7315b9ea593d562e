// Where packed weights live. They are read from end to end, which is a third faster from huge pages.
#pragma once

#include "ops/array.h"

namespace turbo {

// A new vector of bytes. Most packs are smaller than a huge page, so they are cut from shared slabs. Each
// gives its own pages back to the system when it is freed, whatever becomes of its neighbours.
Array empty_pack(int64_t bytes);

}  // namespace turbo
