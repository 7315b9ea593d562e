// Dot products with no memory to wait for, so that a benchmark can tell how near the others come.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_SET {

inline int64_t multiply_at_peak(int64_t rounds) {
  constexpr int kSums = kTileRows * kTileVectors;
  // The compiler cannot know these, and so must compute every product.
  volatile Ints unknown = Ints{} + 1;
  const Ints weights = unknown;
  Ints sums[kSums] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    JITQUANT_UNROLL for (Ints& sum : sums) { sum = dot(sum, unknown, weights); }
  }
  JITQUANT_UNROLL for (const Ints sum : sums) { unknown = sum; }
  return rounds * kSums * kVectorBytes;
}

}  // namespace turbo::JITQUANT_SET
