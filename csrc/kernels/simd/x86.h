// The x86 intrinsics, or for tests an emulation of them that runs on any CPU.
#pragma once

#ifdef JITQUANT_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif
