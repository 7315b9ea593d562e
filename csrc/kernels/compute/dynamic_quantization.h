// Dynamic quantization of one row of floats: smoothing, Hadamard rotation, and symmetric quantization by the
// row's largest magnitude.
#pragma once

#include <cmath>

#include "compute/reductions.h"
#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

// Every ISA runs the stages of the Hadamard transform in the same order, with the nearest pairs first.
template <int kDistance = 1>
JITQUANT_INLINE Floats hadamard_within_vector(Floats x) {
  if constexpr (kDistance < kLanes) {
    Floats signs{};
    JITQUANT_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      signs[lane] = (lane & kDistance) == 0 ? 1 : -1;
    }
    return hadamard_within_vector<2 * kDistance>(fmadd(x, signs, swap_lanes<kDistance>(x)));
  } else {
    return x;
  }
}

template <int kCount, class Value>
JITQUANT_INLINE void hadamard_butterflies(Value (&values)[kCount]) {
  JITQUANT_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
    JITQUANT_UNROLL for (int index = 0; index < kCount; ++index) {
      if ((index & distance) == 0) {
        const Value sum = values[index] + values[index + distance];
        values[index + distance] = values[index] - values[index + distance];
        values[index] = sum;
      }
    }
  }
}

template <int kSize>
JITQUANT_INLINE void hadamard_block(const float* x, const float* factors, float* y) {
  const float norm = 1 / std::sqrt(float{kSize});
  if constexpr (kSize >= kLanes) {
    Floats values[kSize / kLanes];
    JITQUANT_UNROLL for (int pos = 0; pos < kSize; pos += kLanes) {
      const auto input = load<Floats>(x + pos);
      values[pos / kLanes] =
          hadamard_within_vector(factors == nullptr ? input : input * load<Floats>(factors + pos));
    }
    hadamard_butterflies(values);
    JITQUANT_UNROLL for (int pos = 0; pos < kSize; pos += kLanes) {
      store(y + pos, values[pos / kLanes] * norm);
    }
  } else {
    float values[kSize];
    for (int pos = 0; pos < kSize; ++pos) {
      values[pos] = factors == nullptr ? x[pos] : x[pos] * factors[pos];
    }
    hadamard_butterflies(values);
    for (int pos = 0; pos < kSize; ++pos) {
      y[pos] = values[pos] * norm;
    }
  }
}

// Transforms blocks of kSize while they fit, and then the rest of the row in smaller blocks.
template <int kSize>
JITQUANT_INLINE void hadamard_from(int64_t pos, const float* x, const float* factors, int64_t features,
                                   float* y) {
  for (; pos + kSize <= features; pos += kSize) {
    if (factors == nullptr) {
      hadamard_block<kSize>(x + pos, nullptr, y + pos);
    } else {
      hadamard_block<kSize>(x + pos, factors + pos, y + pos);
    }
  }
  if constexpr (kSize > 1) {
    hadamard_from<kSize / 2>(pos, x, factors, features, y);
  }
}

JITQUANT_KERNEL void transform_row(const float* x, const RowTransform& transform, float* y) {
  const float* factors = transform.factors;
  if (transform.is_rotated) {
    return hadamard_from<kHadamardBlock>(0, x, factors, transform.features, y);
  }
  for_each_vector(transform.features, [=](int64_t pos, int count) {
    const Floats input = load_floats(x + pos, count);
    store_floats(y + pos, factors == nullptr ? input : input * load_floats(factors + pos, count), count);
  });
}

inline float quantize_row(const float* x, int64_t features, uint8_t* quantized) {
  AbsMax even;
  AbsMax odd;
  for (int64_t pos = 0; pos < features; pos += int64_t{2} * kLanes) {
    even.update(load<Floats>(x + pos));
    odd.update(load<Floats>(x + pos + kLanes));
  }
  even.update(splat(odd.value()));
  // Below this minimum, the inverse scale would overflow.
  even.update(splat(1e-35F));
  const float absmax = even.value();
  const Floats inverse_scale = splat(127 / absmax);
  const Floats zero_point = splat(kDynamicZeroPoint);
  for (int64_t pos = 0; pos < features; pos += 2 * kLanes) {
    store_u8(quantized + pos, fmadd(load<Floats>(x + pos), inverse_scale, zero_point),
             fmadd(load<Floats>(x + pos + kLanes), inverse_scale, zero_point));
  }
  return absmax < INFINITY ? absmax / 127 : NAN;
}

inline void sum_int4_groups(uint8_t* quantized, int64_t groups, float* sums) {
  for (int64_t group = 0; group < groups; ++group, quantized += kInt4GroupSize) {
    int sum = 0;
    for (int pos = 0; pos < kInt4GroupSize; ++pos) {
      sum += quantized[pos];
      quantized[pos] ^= kDynamicZeroPoint;
    }
    sums[group] = static_cast<float>(sum - kInt4GroupSize * kDynamicZeroPoint);
  }
}

}  // namespace turbo::JITQUANT_ISA
