// The x86 intrinsics, or for tests an emulation of them that runs on any CPU.
#pragma once

#ifdef JITQUANT_EMULATED
#include "tests/emulation.h"
#else
#include <immintrin.h>
#endif
