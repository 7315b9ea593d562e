// Rotates a row of floats, and quantizes it by its own range.
#pragma once

#include <cmath>

#include "compute/float_sums.h"
#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_SET {

// Every set takes the steps of the Hadamard transform in the same order: the nearest pairs first.
template <int kDistance = 1>
JITQUANT_INLINE Floats rotate_lanes(Floats x) {
  if constexpr (kDistance < kLanes) {
    Floats signs{};
    JITQUANT_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      signs[lane] = (lane & kDistance) == 0 ? 1 : -1;
    }
    return rotate_lanes<2 * kDistance>(multiply_add(x, signs, exchange<kDistance>(x)));
  } else {
    return x;
  }
}

template <int kCount, class Value>
JITQUANT_INLINE void rotate_across(Value (&values)[kCount]) {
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
JITQUANT_INLINE void rotate_block(const float* x, const float* factors, float* y) {
  const float norm = 1 / std::sqrt(float{kSize});
  if constexpr (kSize >= kLanes) {
    Floats values[kSize / kLanes];
    JITQUANT_UNROLL for (int at = 0; at < kSize; at += kLanes) {
      const auto given = load<Floats>(x + at);
      values[at / kLanes] = rotate_lanes(factors == nullptr ? given : given * load<Floats>(factors + at));
    }
    rotate_across(values);
    JITQUANT_UNROLL for (int at = 0; at < kSize; at += kLanes) { store(y + at, values[at / kLanes] * norm); }
  } else {
    float values[kSize];
    for (int at = 0; at < kSize; ++at) {
      values[at] = factors == nullptr ? x[at] : x[at] * factors[at];
    }
    rotate_across(values);
    for (int at = 0; at < kSize; ++at) {
      y[at] = values[at] * norm;
    }
  }
}

// Blocks of one size while they fit, and then smaller ones.
template <int kSize>
JITQUANT_INLINE void rotate_from(int64_t at, const float* x, const float* factors, int64_t features,
                                 float* y) {
  for (; at + kSize <= features; at += kSize) {
    if (factors == nullptr) {
      rotate_block<kSize>(x + at, nullptr, y + at);
    } else {
      rotate_block<kSize>(x + at, factors + at, y + at);
    }
  }
  if constexpr (kSize > 1) {
    rotate_from<kSize / 2>(at, x, factors, features, y);
  }
}

JITQUANT_KERNEL void transform_row(const float* x, const RowTransform& transform, float* y) {
  const float* factors = transform.factors;
  if (transform.is_rotated) {
    return rotate_from<kRotationBlock>(0, x, factors, transform.features, y);
  }
  for_each_vector(transform.features, [=](int64_t at, int count) {
    const Floats given = load_floats(x + at, count);
    store_floats(y + at, factors == nullptr ? given : given * load_floats(factors + at, count), count);
  });
}

inline float quantize_row(const float* x, int64_t features, uint8_t* levels) {
  Largest even;
  Largest odd;
  for (int64_t at = 0; at < features; at += int64_t{2} * kLanes) {
    even.see(load<Floats>(x + at));
    odd.see(load<Floats>(x + at + kLanes));
  }
  even.see(splat(odd.value()));
  // Under this floor the gain would overflow.
  even.see(splat(1e-35F));
  const float top = even.value();
  const Floats gain = splat(127 / top);
  const Floats zero = splat(kRowZeroPoint);
  for (int64_t at = 0; at < features; at += 2 * kLanes) {
    store_levels(levels + at, multiply_add(load<Floats>(x + at), gain, zero),
                 multiply_add(load<Floats>(x + at + kLanes), gain, zero));
  }
  return top < INFINITY ? top / 127 : NAN;
}

inline void sum_groups(uint8_t* levels, int64_t groups, float* sums) {
  for (int64_t group = 0; group < groups; ++group, levels += kGroup) {
    int sum = 0;
    for (int at = 0; at < kGroup; ++at) {
      sum += levels[at];
      levels[at] ^= kRowZeroPoint;
    }
    sums[group] = static_cast<float>(sum - kGroup * kRowZeroPoint);
  }
}

}  // namespace turbo::JITQUANT_SET
