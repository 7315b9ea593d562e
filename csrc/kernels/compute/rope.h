// Rotary position embedding (RoPE), which pairs each feature of a row's first half with one of its second.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

JITQUANT_KERNEL void rope(const float* x, const float* cos, const float* sin, int64_t half, float* y) {
  for_each_vector(half, [=](int64_t pos, int count) {
    const int64_t later = pos + half;
    const Floats first = load_floats(x + pos, count);
    const Floats second = load_floats(x + later, count);
    store_floats(y + pos, first * load_floats(cos + pos, count) - second * load_floats(sin + pos, count),
                 count);
    store_floats(y + later,
                 second * load_floats(cos + later, count) + first * load_floats(sin + later, count), count);
  });
}

}  // namespace turbo::JITQUANT_ISA
