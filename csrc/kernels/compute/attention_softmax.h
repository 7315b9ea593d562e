// Masking and softmax for rows of attention scores.
#pragma once

#include <cmath>

#include "compute/activations.h"
#include "compute/reductions.h"
#include "kernels.h"

namespace turbo::JITQUANT_ISA {

// A score this far below its row's maximum gets a softmax weight of exactly zero, so that no product is
// denormal.
constexpr float kSoftmaxCutoff = 64;

// Loads `count` elements that are `stride` apart, and sets the other lanes to zero.
template <class Element>
JITQUANT_KERNEL Floats gather(const Element* src, int64_t stride, int count) {
  float gathered[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) {
    gathered[lane] = src[lane * stride];
  }
  return load<Floats>(gathered);
}

// Loads `count` elements of a row from `pos` on, as floats.
template <class Element>
JITQUANT_INLINE Floats load_strided(const Element* row, int64_t stride, int64_t pos, int count) {
  if (!JITQUANT_LIKELY(stride == 1)) {
    return gather(row + pos * stride, stride, count);
  }
  if constexpr (sizeof(Element) == 1) {
    return to_floats(load_u8(row + pos, count));
  } else {
    return load_floats(row + pos, count);
  }
}

template <class Element>
JITQUANT_INLINE const Element* row_of(const MatrixView<Element>& matrix, int64_t row) {
  return matrix.data == nullptr ? nullptr : matrix.data + row * matrix.row_stride;
}

// Calls `visit(index, floats, count)` for each vector of the first `length` elements of a row.
template <class Visit>
JITQUANT_INLINE void read_row(const MatrixView<float>& matrix, int64_t row, int64_t length, Visit visit) {
  const float* src = row_of(matrix, row);
  const int64_t stride = matrix.column_stride;
  for_each_vector(length,
                  [&](int64_t pos, int count) { visit(pos, load_strided(src, stride, pos, count), count); });
}

// Returns how many keys the causal mask, if there is one, lets a query attend to.
JITQUANT_INLINE int64_t visible_key_count(const AttentionParams& params, int64_t query) {
  const int64_t visible = params.first_query + query + 1;
  return params.is_causal && visible < params.key_count ? visible : params.key_count;
}

JITQUANT_INLINE bool has_masks(const AttentionParams& params) {
  return params.biases[0].data != nullptr || params.biases[1].data != nullptr ||
         params.bool_mask.data != nullptr;
}

// Writes the first `visible` elements of the row that write_additive_mask describes. With kIsDense, there is
// no boolean mask, and the biases have a stride of 1.
template <bool kIsDense>
JITQUANT_INLINE void write_visible_mask(const AttentionParams& params, int64_t query, int64_t visible,
                                        float* row, Floats& total) {
  const float* const first = row_of(params.biases[0], query);
  const float* const second = row_of(params.biases[1], query);
  const uint8_t* const bools = kIsDense ? nullptr : row_of(params.bool_mask, query);
  const int64_t first_stride = kIsDense ? 1 : params.biases[0].column_stride;
  const int64_t second_stride = kIsDense ? 1 : params.biases[1].column_stride;
  const int64_t bool_stride = params.bool_mask.column_stride;
  const Ints masks_if_set = Ints{} - (params.masked_value ? 1 : 0);
  for_each_vector(visible, [&](int64_t pos, int count) {
    Floats bias = first == nullptr ? Floats{} : load_strided(first, first_stride, pos, count);
    if (second != nullptr) {
      bias += load_strided(second, second_stride, pos, count);
    }
    total += bias;
    if (bools != nullptr) {
      bias = (load_strided(bools, bool_stride, pos, count) != 0.F) == masks_if_set ? splat(-INFINITY) : bias;
    }
    if (count != kLanes) {
      bias = lane_indices() < count ? bias : splat(-INFINITY);
    }
    store(row + pos, bias);
  });
}

// Writes the row that is added to a query's scores: the sum of the biases, and -infinity for masked keys and
// for the padding up to `length`. The biases are also added to `total`, so that the caller can detect NaN or
// positive infinity among them.
JITQUANT_INLINE void write_additive_mask(const AttentionParams& params, int64_t query, int64_t length,
                                         float* row, Floats& total) {
  const int64_t visible = visible_key_count(params, query);
  const auto& [first, second] = params.biases;
  // The usual case is compiled apart, because a loop that may call `gather` keeps nothing in registers.
  if (params.bool_mask.data == nullptr && first.column_stride == 1 &&
      (second.data == nullptr || second.column_stride == 1)) {
    write_visible_mask<true>(params, query, visible, row, total);
  } else {
    write_visible_mask<false>(params, query, visible, row, total);
  }
  for (int64_t pos = round_up(visible, kLanes); pos < length; pos += kLanes) {
    store(row + pos, splat(-INFINITY));
  }
}

// `length` must be a multiple of kPartialSums.
JITQUANT_INLINE float row_max(const float* row, int64_t length) {
  Floats highest[kSumVectors];
  JITQUANT_UNROLL for (auto& part : highest) { part = splat(-INFINITY); }
  for (int64_t pos = 0; pos < length; pos += kPartialSums) {
    JITQUANT_UNROLL for (int part = 0; part < kSumVectors; ++part) {
      highest[part] = maximum(highest[part], load<Floats>(row + pos + int64_t{part} * kLanes));
    }
  }
  JITQUANT_UNROLL for (int part = 1; part < kSumVectors; ++part) {
    highest[0] = maximum(highest[0], highest[part]);
  }
  return horizontal_max(highest[0]);
}

// Replaces rows of scores by unnormalized softmax weights, and writes the factor that normalizes each row to
// `inverse_sums`. Returns false if a row's maximum is out of range. Each stage loops over all rows, so that
// their reductions overlap.
template <int kRows>
JITQUANT_INLINE bool softmax_rows(const AttentionParams& params, int64_t row_stride, int64_t length,
                                  float (&inverse_sums)[kRows]) {
  float maxima[kRows];
  for (int row = 0; row < kRows; ++row) {
    maxima[row] = row_max(params.scores + row * row_stride, length);
  }
  bool is_valid = true;
  for (int row = 0; row < kRows; ++row) {
    float* const scores = params.scores + row * row_stride;
    const float highest = maxima[row];
    const float total = sum_row(length, [=](Floats sums, int64_t pos, int /*count*/) {
      const Floats shifted = load<Floats>(scores + pos) - highest;
      const Floats weights = shifted > -kSoftmaxCutoff ? exp2_plus(shifted * kLog2E) : Floats{};
      store(scores + pos, weights);
      return sums + weights;
    });
    const bool is_fully_masked = highest == -INFINITY;
    inverse_sums[row] = is_fully_masked ? 0 : 1 / total;
    is_valid &=
        is_fully_masked ? params.zero_masked_rows : highest > params.min_row_max && highest < INFINITY;
  }
  return is_valid;
}

}  // namespace turbo::JITQUANT_ISA
