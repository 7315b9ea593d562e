// Chooses the instruction set that the kernels run on.
#pragma once

#include <vector>

#include "kernels.h"

namespace turbo {

// The sets that were built and that this CPU has, from the slowest up.
std::vector<Kernels> available_kernels();

// The last of those, or the last up to the one that JITQUANT_MAX_ISA names.
const Kernels& kernels();

}  // namespace turbo
