// Finds the keys that a query's masks leave, so that attention need neither compute the others nor read the
// masks for each head.
#pragma once

#include "compute/attention_softmax.h"

namespace turbo::JITQUANT_ISA {

// A key counts as masked if its bias is this far below the query's highest.
constexpr float kMaskedBias = 5000;

JITQUANT_INLINE KeySpan span_of(const float* biases, int length) {
  const float highest = row_max(biases, length);
  // The last term allows for the rounding of a score that is added to a large bias.
  const float threshold = highest - kMaskedBias - std::fabs(highest) / 1024;
  Ints firsts = Ints{} + length;
  Ints ends{};
  Ints zeros{};
  for (int pos = 0; pos < length; pos += kLanes) {
    const auto bias = load<Floats>(biases + pos);
    const Ints keys = lane_indices() + pos;
    // NaN is not masked.
    const Ints is_masked = bias <= threshold;
    firsts = (is_masked | (firsts < keys)) != 0 ? firsts : keys;
    ends = is_masked != 0 ? ends : keys + 1;
    zeros -= (bias == 0.F) & ~is_masked;
  }
  const auto begin = static_cast<int>(-horizontal_max(-to_floats(firsts)));
  const auto end = static_cast<int>(horizontal_max(to_floats(ends)));
  return {begin, end, end > 0 && static_cast<int>(horizontal_sum(to_floats(zeros))) == end};
}

template <class Element>
JITQUANT_INLINE bool repeats_previous_row(const MatrixView<Element>& mask, int64_t row, int64_t length) {
  return mask.data == nullptr || mask.row_stride == 0 ||
         (mask.column_stride == 1 &&
          std::memcmp(row_of(mask, row), row_of(mask, row - 1), length * sizeof(Element)) == 0);
}

// A padding mask is the same for every query, though models often write it out for each.
JITQUANT_INLINE bool has_previous_masks(const AttentionParams& params, int64_t query) {
  return query > 0 && !params.is_causal && repeats_previous_row(params.bool_mask, query, params.key_count) &&
         repeats_previous_row(params.biases[0], query, params.key_count) &&
         repeats_previous_row(params.biases[1], query, params.key_count);
}

JITQUANT_KERNEL void find_key_spans(const AttentionParams& params, bool scans_masks, KeySpan* spans) {
  const auto length = static_cast<int>(round_up(params.key_count, kPartialSums));
  for (int64_t query = 0; query < params.query_count; ++query) {
    if (!scans_masks || !has_masks(params)) {
      spans[query] = {0, static_cast<int>(visible_key_count(params, query)), !has_masks(params)};
    } else if (has_previous_masks(params, query)) {
      spans[query] = spans[query - 1];
    } else {
      Floats unused{};
      write_additive_mask(params, query, length, params.scores, unused);
      spans[query] = span_of(params.scores, length);
    }
  }
}

}  // namespace turbo::JITQUANT_ISA
