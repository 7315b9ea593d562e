// Layer norm and RMS norm of one row of floats.
#pragma once

#include <cmath>

#include "compute/reductions.h"
#include "kernels.h"

namespace turbo::JITQUANT_ISA {

// Returns the mean of a row's first few elements. The variance is computed about this estimate, because about
// zero it would suffer cancellation when the mean is large.
JITQUANT_INLINE float estimate_mean(const float* x, int64_t length) {
  const int64_t samples = length < kPartialSums ? length : kPartialSums;
  const auto add = [=](Floats sums, int64_t pos, int count) { return sums + load_floats(x + pos, count); };
  return sum_row(samples, add) / static_cast<float>(samples);
}

JITQUANT_KERNEL bool normalize(const NormParams& params) {
  const NormParams row = params;
  const auto features = static_cast<float>(row.features);
  const float* x = row.x;
  if (row.residual != nullptr) {
    float* sum = row.sum == nullptr ? row.output : row.sum;
    for_each_vector(row.features, [&](int64_t pos, int count) {
      store_floats(sum + pos, load_floats(x + pos, count) + load_floats(row.residual + pos, count), count);
    });
    x = sum;
  }
  const float shift = row.is_centred ? estimate_mean(x, row.features) : 0;
  const auto add = [=](MultiSum<2> moments, int64_t pos, int count) {
    const Floats shifted = first_lanes(load_floats(x + pos, count) - shift, count);
    return MultiSum<2>{moments.sums[0] + shifted, fmadd(shifted, shifted, moments.sums[1])};
  };
  const auto moments = partial_sums_of_row<MultiSum<2>>(row.features, add);
  const float mean = row.is_centred ? horizontal_sum(moments.sums[0]) / features : 0;
  const float mean_square = horizontal_sum(moments.sums[1]) / features;
  const float rstd = 1 / std::sqrt((mean_square > mean * mean ? mean_square - mean * mean : 0) + row.eps);
  for_each_vector(row.features, [&](int64_t pos, int count) {
    const Floats normalized = (load_floats(x + pos, count) - shift - mean) * rstd;
    const Floats scaled =
        row.weight == nullptr ? normalized : normalized * load_floats(row.weight + pos, count);
    store_floats(row.output + pos, row.bias == nullptr ? scaled : scaled + load_floats(row.bias + pos, count),
                 count);
  });
  return mean_square < INFINITY;
}

}  // namespace turbo::JITQUANT_ISA
