// Rows of attention scores: their masks, and their softmax.
#pragma once

#include <cmath>

#include "compute/curves.h"
#include "compute/float_sums.h"
#include "kernels.h"

namespace turbo::JITQUANT_SET {

// A score this far below its row's highest has a share of exactly zero, so no product is ever denormal.
constexpr float kNegligible = 64;

// `count` elements that are `stride` apart, and zeros after them.
template <class Element>
JITQUANT_KERNEL Floats gather(const Element* source, int64_t stride, int count) {
  float gathered[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) {
    gathered[lane] = source[lane * stride];
  }
  return load<Floats>(gathered);
}

// Calls `visit(index, floats, count)` for each vector of the first `length` elements of a row.
template <class Element, class Visit>
JITQUANT_INLINE void read_row(const Matrix<Element>& matrix, int64_t row, int64_t length, Visit visit) {
  const Element* source = matrix.data + row * matrix.row_stride;
  const int64_t stride = matrix.column_stride;
  if (stride != 1) {
    return for_each_vector(length, [&](int64_t at, int count) {
      visit(at, gather(source + at * stride, stride, count), count);
    });
  }
  for_each_vector(length, [&](int64_t at, int count) {
    if constexpr (sizeof(Element) == 1) {
      visit(at, to_floats(load_levels(source + at, count)), count);
    } else {
      visit(at, load_floats(source + at, count), count);
    }
  });
}

// How many keys causality leaves to a query.
JITQUANT_INLINE int64_t keys_seen_by(const Attention& task, int64_t query) {
  const int64_t seen = task.first_query + query + 1;
  return task.is_causal && seen < task.key_count ? seen : task.key_count;
}

JITQUANT_INLINE bool has_masks(const Attention& task) {
  return task.biases[0].data != nullptr || task.biases[1].data != nullptr || task.flags.data != nullptr;
}

// Writes what is added to a query's scores, with -infinity from the last key that it may see up to `length`.
// `total` adds up the biases, so it stays below infinity unless one is NaN or infinity.
JITQUANT_INLINE void write_biases(const Attention& task, int64_t query, int64_t length, float* row,
                                  Floats& total) {
  const int64_t seen = keys_seen_by(task, query);
  const auto limit = static_cast<int>(seen);
  for (int at = 0; at < length; at += kLanes) {
    store(row + at, lane_numbers() + at < limit ? Floats{} : splat(-INFINITY));
  }
  Floats sums{};
  for (const Matrix<float>& bias : task.biases) {
    if (bias.data != nullptr) {
      read_row(bias, query, seen, [&](int64_t at, Floats some, int /*count*/) {
        sums += some;
        store(row + at, load<Floats>(row + at) + some);
      });
    }
  }
  total += sums;
  if (task.flags.data != nullptr) {
    const Ints hides_if_set = Ints{} - (task.hiding_flag ? 1 : 0);
    read_row(task.flags, query, seen, [=](int64_t at, Floats flags, int /*count*/) {
      store(row + at, (flags != 0.F) == hides_if_set ? splat(-INFINITY) : load<Floats>(row + at));
    });
  }
}

// The length is a multiple of kPartialSums.
JITQUANT_INLINE float highest_of(const float* row, int64_t length) {
  Floats highest[kSumVectors];
  JITQUANT_UNROLL for (auto& part : highest) { part = splat(-INFINITY); }
  for (int64_t at = 0; at < length; at += kPartialSums) {
    JITQUANT_UNROLL for (int part = 0; part < kSumVectors; ++part) {
      highest[part] = greater(highest[part], load<Floats>(row + at + int64_t{part} * kLanes));
    }
  }
  JITQUANT_UNROLL for (int part = 1; part < kSumVectors; ++part) {
    highest[0] = greater(highest[0], highest[part]);
  }
  return greatest_lane(highest[0]);
}

// Turns rows of scores into shares, which `gains` would make sum to 1. Gives false if a row is not to be
// trusted. Each step is taken for all rows, so that they need not wait for their own sums.
template <int kRows>
JITQUANT_INLINE bool to_shares(const Attention& task, int64_t pitch, int64_t length, float (&gains)[kRows]) {
  float tops[kRows];
  for (int row = 0; row < kRows; ++row) {
    tops[row] = highest_of(task.scores + row * pitch, length);
  }
  bool is_trusted = true;
  for (int row = 0; row < kRows; ++row) {
    float* const scores = task.scores + row * pitch;
    const float top = tops[row];
    const float total = sum_along(length, [=](Floats sums, int64_t at, int /*count*/) {
      const Floats below = load<Floats>(scores + at) - top;
      const Floats shares = below > -kNegligible ? power_of_two(below * kLog2E) : Floats{};
      store(scores + at, shares);
      return sums + shares;
    });
    const bool is_blind = top == -INFINITY;
    gains[row] = is_blind ? 0 : 1 / total;
    is_trusted &= is_blind ? task.blind_gives_zeros : top > task.least_top && top < INFINITY;
  }
  return is_trusted;
}

}  // namespace turbo::JITQUANT_SET
