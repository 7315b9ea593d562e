// Dynamic quantization of rows of floats: smoothing, Hadamard rotation, and symmetric quantization by each
// row's largest magnitude.
#pragma once

#include <cmath>

#include "compute/epilogue.h"
#include "compute/reductions.h"
#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

// Every ISA runs the stages of the Hadamard transform in the same order, with the nearest pairs first. All
// the vectors go through a stage before any goes through the next, which hides its latency.
template <int kDistance = 1, int kCount>
JITQUANT_INLINE void hadamard_within_vectors(Floats (&values)[kCount]) {
  if constexpr (kDistance < kLanes) {
    const Floats signs = (lane_indices() & kDistance) == 0 ? splat(1) : splat(-1);
    JITQUANT_UNROLL for (Floats& x : values) { x = fmadd(x, signs, swap_lanes<kDistance>(x)); }
    hadamard_within_vectors<2 * kDistance>(values);
  }
}

// Transforms each kSize of the values.
template <int kSize, int kCount, class Value>
JITQUANT_INLINE void hadamard_butterflies(Value (&values)[kCount]) {
  JITQUANT_UNROLL for (int distance = 1; distance < kSize; distance *= 2) {
    JITQUANT_UNROLL for (int index = 0; index < kCount; ++index) {
      if ((index & distance) == 0) {
        const Value sum = values[index] + values[index + distance];
        values[index + distance] = values[index] - values[index + distance];
        values[index] = sum;
      }
    }
  }
}

template <int kSize, int kBlocks = 1>
JITQUANT_INLINE void hadamard_blocks(const float* x, const float* factors, float* y, AbsMax& absmax) {
  const float norm = 1 / std::sqrt(float{kSize});
  if constexpr (kSize >= kLanes) {
    constexpr int kVectors = kBlocks * kSize / kLanes;
    Floats values[kVectors];
    JITQUANT_UNROLL for (int index = 0; index < kVectors; ++index) {
      const auto input = load<Floats>(x + index * kLanes);
      values[index] = factors == nullptr ? input : input * load<Floats>(factors + index * kLanes);
    }
    hadamard_within_vectors(values);
    hadamard_butterflies<kSize / kLanes>(values);
    JITQUANT_UNROLL for (int index = 0; index < kVectors; ++index) {
      values[index] *= norm;
      store(y + index * kLanes, values[index]);
    }
    absmax.update(values);
  } else {
    float values[kSize];
    for (int pos = 0; pos < kSize; ++pos) {
      values[pos] = factors == nullptr ? x[pos] : x[pos] * factors[pos];
    }
    hadamard_butterflies<kSize>(values);
    for (int pos = 0; pos < kSize; ++pos) {
      y[pos] = values[pos] * norm;
      absmax.update(splat(y[pos]));
    }
  }
}

// Transforms blocks of kSize while they fit, and then the rest of the row in smaller blocks.
template <int kSize>
JITQUANT_INLINE void hadamard_from(int64_t pos, const float* x, const float* factors, int64_t features,
                                   float* y, AbsMax& absmax) {
  const auto transform_blocks = [&](auto count) {
    constexpr int kBlocks = decltype(count)::value;
    for (; pos + kBlocks * kSize <= features; pos += kBlocks * kSize) {
      if (factors == nullptr) {
        hadamard_blocks<kSize, kBlocks>(x + pos, nullptr, y + pos, absmax);
      } else {
        hadamard_blocks<kSize, kBlocks>(x + pos, factors + pos, y + pos, absmax);
      }
    }
  };
  // One block of the widest vectors is too few of them to hide the latency.
  if constexpr (kSize == kHadamardBlock && kSize / kLanes < 8) {
    transform_blocks(std::integral_constant<int, 2>{});
  }
  transform_blocks(std::integral_constant<int, 1>{});
  if constexpr (kSize > 1) {
    hadamard_from<kSize / 2>(pos, x, factors, features, y, absmax);
  }
}

// Returns the largest magnitude in `y`.
JITQUANT_KERNEL float transform_row(const float* x, const RowTransform& transform, float* y) {
  const float* factors = transform.factors;
  AbsMax absmax;
  if (transform.is_rotated) {
    hadamard_from<kHadamardBlock>(0, x, factors, transform.features, y, absmax);
  } else {
    for_each_vector(transform.features, [&](int64_t pos, int count) {
      const Floats input = load_floats(x + pos, count);
      const Floats value = factors == nullptr ? input : input * load_floats(factors + pos, count);
      store_floats(y + pos, value, count);
      absmax.update(value);
    });
  }
  return absmax.value();
}

// Each row's scale ends a long chain of dependent instructions. In a loop of their own, those chains overlap.
inline void quantize_rows(const QuantizeParams& given) {
  const QuantizeParams params = given;
  const int64_t features = params.transform.features;
  const int64_t padded = round_up(features, kHadamardBlock);
  for (int64_t row = 0; row < params.rows; ++row) {
    params.scales[row] =
        transform_row(params.x + row * features, params.transform, params.transformed + row * padded);
  }
  const Floats zero_point = splat(kDynamicZeroPoint);
  for (int64_t row = 0; row < params.rows; ++row) {
    // Below this minimum, the inverse scale would overflow.
    const float absmax = params.scales[row] < 1e-35F ? 1e-35F : params.scales[row];
    const Floats inverse_scale = splat(127 / absmax);
    const float* const x = params.transformed + row * padded;
    for (int64_t pos = 0; pos < padded; pos += kNTileVectors * kLanes) {
      Floats values[kNTileVectors];
      JITQUANT_UNROLL for (int vector = 0; vector < kNTileVectors; ++vector) {
        values[vector] = fmadd(load<Floats>(x + pos + vector * kLanes), inverse_scale, zero_point);
      }
      store_row(params.quantized + row * params.row_stride + pos, values);
    }
    params.scales[row] = absmax < INFINITY ? absmax / 127 : NAN;
  }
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
