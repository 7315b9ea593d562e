// The x86 intrinsics, or for tests an emulation of them that runs on any CPU.
#pragma once

#ifdef JITQUANT_EMULATED
#include "tests/x86_emulation.h"
#elif defined(__clang__)
#include <immintrin.h>
#else
// GCC 12 warns of the undefined vectors that its own AVX-512 intrinsics pass on.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
