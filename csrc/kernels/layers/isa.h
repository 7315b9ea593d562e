// Chooses the instruction set (ISA) that the kernels run on.
#pragma once

#include <vector>

#include "kernels.h"

namespace turbo {

// Returns the kernels of each ISA that was built and that this CPU supports, from the slowest to the fastest.
std::vector<Kernels> available_kernels();

// Returns the kernels of the fastest available ISA that JITQUANT_MAX_ISA allows.
const Kernels& kernels();

}  // namespace turbo
