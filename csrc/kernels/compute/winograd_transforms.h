// The three transforms of Winograd's F(4x4, 3x3), in integers, for the points 0, 1, -1, 2, -2 and infinity.
//
// The usual weight transform has fractions. Here the output transform has their numerators, and so gives a
// known multiple of each output. All arithmetic wraps, which loses nothing if the final value fits.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

// Bytes become at most 25,500 in magnitude after both axes.
struct InputTransform {
  static constexpr int kFrom = kWinogradInputs;
  static constexpr int kTo = kWinogradInputs;

  static JITQUANT_INLINE void apply(const Halves (&x)[kFrom], Halves (&y)[kTo]) {
    const Halves even = x[4] - x[2];
    const Halves odd = x[3] - x[1];
    const Halves near_even = x[4] - (x[2] << 2);
    const Halves near_odd = x[3] - (x[1] << 2);
    y[0] = ((x[0] - x[2]) << 2) + even;
    y[1] = near_even + near_odd;
    y[2] = near_even - near_odd;
    y[3] = even + (odd + odd);
    y[4] = even - (odd + odd);
    y[5] = (x[5] - x[3]) - (odd << 2);
  }
};

// Weights become at most 6,272 in magnitude after both axes.
struct WeightTransform {
  static constexpr int kFrom = 3;
  static constexpr int kTo = kWinogradInputs;

  static JITQUANT_INLINE void apply(const Halves (&w)[kFrom], Halves (&y)[kTo]) {
    const Halves near = w[0] + w[2];
    const Halves far = w[0] + (w[2] << 2);
    y[0] = w[0];
    y[1] = near + w[1];
    y[2] = near - w[1];
    y[3] = far + (w[1] + w[1]);
    y[4] = far - (w[1] + w[1]);
    y[5] = w[2];
  }
};

// Output i is multiplied by `3 << kShifts[i]`.
struct OutputTransform {
  static constexpr int kFrom = kWinogradInputs;
  static constexpr int kTo = kWinogradOutputs;
  static constexpr int kShifts[kTo] = {3, 2, 1, 1};

  static JITQUANT_INLINE void apply(const Words (&m)[kFrom], Words (&y)[kTo]) {
    const Words near_sum = m[1] + m[2];
    const Words near_difference = m[1] - m[2];
    const Words far_sum = m[3] + m[4];
    const Words far_difference = m[3] - m[4];
    y[0] = m[0] * 6 + (far_sum - (near_sum << 2));
    y[1] = far_difference - (near_difference + near_difference);
    y[2] = far_sum - near_sum;
    y[3] = m[5] * 6 + (far_difference + far_difference - near_difference);
  }

  // Divides an output of both axes by its factor. Nine is odd, so it has an inverse modulo 2^32.
  static JITQUANT_INLINE Ints unscaled(Words y, int row, int column) {
    constexpr uint32_t kInverseOfNine = 0x38E38E39;
    return Ints(y * kInverseOfNine) >> (kShifts[row] + kShifts[column]);
  }
};

}  // namespace turbo::JITQUANT_ISA
