// A loop of dot products that reads no weights from memory. Benchmarks compare the real kernels with its
// throughput.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

inline int64_t multiply_at_peak(int64_t rounds) {
  constexpr int kAccumulators = kMR * kNTileVectors;
  // The operand is volatile, so the compiler must emit every dot product.
  volatile Ints unknown = Ints{} + 1;
  const Ints weights = unknown;
  Ints acc[kAccumulators] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    JITQUANT_UNROLL for (Ints& sum : acc) { sum = dot4(sum, unknown, weights); }
  }
  JITQUANT_UNROLL for (const Ints sum : acc) { unknown = sum; }
  return rounds * kAccumulators * kVectorBytes;
}

}  // namespace turbo::JITQUANT_ISA
