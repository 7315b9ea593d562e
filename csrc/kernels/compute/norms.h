// Layer norm and RMS norm of rows of floats.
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

// A row's mean is `shift + mean`.
struct RowStatistics {
  const float* x;
  float shift;
  float mean;
  float rstd;
  bool is_finite;
};

// Returns the row to normalize. If there is a residual, it first writes the sum.
JITQUANT_INLINE const float* input_row(const NormParams& params, int64_t start) {
  const float* const x = params.x + start;
  if (params.residual == nullptr) {
    return x;
  }
  const float* const residual = params.residual + start;
  float* const sum = (params.sum == nullptr ? params.output : params.sum) + start;
  for_each_vector(params.features, [&](int64_t pos, int count) {
    store_floats(sum + pos, load_floats(x + pos, count) + load_floats(residual + pos, count), count);
  });
  return sum;
}

// Completes the statistics of rows whose `x` and `shift` are set. Each addition to a sum waits for the one
// before it, so the rows are summed in lockstep.
template <int kRows>
JITQUANT_INLINE void measure_rows(const NormParams& params, RowStatistics* rows) {
  using Moments = MultiSum<2 * kRows>;
  const auto moments =
      partial_sums_of_row<Moments>(params.features, [=](Moments sums, int64_t pos, int count) {
        JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats shifted = first_lanes(load_floats(rows[row].x + pos, count) - rows[row].shift, count);
          sums.sums[row] += shifted;
          sums.sums[kRows + row] = fmadd(shifted, shifted, sums.sums[kRows + row]);
        }
        return sums;
      });
  const auto features = static_cast<float>(params.features);
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    const float mean = params.is_centred ? horizontal_sum(moments.sums[row]) / features : 0;
    const float mean_square = horizontal_sum(moments.sums[kRows + row]) / features;
    rows[row].mean = mean;
    rows[row].rstd = 1 / std::sqrt((mean_square > mean * mean ? mean_square - mean * mean : 0) + params.eps);
    rows[row].is_finite = mean_square < INFINITY;
  }
}

JITQUANT_KERNEL bool normalize(const NormParams& given, int64_t rows) {
  // A row's statistics end in a long chain of dependent instructions. The CPU overlaps those of several rows.
  constexpr int kRows = 4;
  constexpr int kLockstepRows = kSumVectors > 2 ? 1 : 2;
  const NormParams params = given;
  bool is_finite = true;
  for (int64_t first = 0; first < rows; first += kRows) {
    const int64_t count = rows - first < kRows ? rows - first : kRows;
    RowStatistics statistics[kRows];
    for (int index = 0; index < count; ++index) {
      statistics[index].x = input_row(params, (first + index) * params.features);
      statistics[index].shift = params.is_centred ? estimate_mean(statistics[index].x, params.features) : 0;
    }
    int measured = 0;
    for (; measured + kLockstepRows <= count; measured += kLockstepRows) {
      measure_rows<kLockstepRows>(params, statistics + measured);
    }
    if (measured < count) {
      measure_rows<1>(params, statistics + measured);
    }
    for (int index = 0; index < count; ++index) {
      const RowStatistics row = statistics[index];
      float* const output = params.output + (first + index) * params.features;
      is_finite &= row.is_finite;
      for_each_vector(params.features, [&](int64_t pos, int lanes) {
        const Floats normalized = (load_floats(row.x + pos, lanes) - row.shift - row.mean) * row.rstd;
        const Floats scaled =
            params.weight == nullptr ? normalized : normalized * load_floats(params.weight + pos, lanes);
        store_floats(output + pos,
                     params.bias == nullptr ? scaled : scaled + load_floats(params.bias + pos, lanes), lanes);
      });
    }
  }
  return is_finite;
}

}  // namespace turbo::JITQUANT_ISA
