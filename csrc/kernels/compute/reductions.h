// Sums and maxima of floats, in an order that gives the same bits for any vector width.
#pragma once

#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

// A row is summed in this many partial sums. Element i goes to partial sum `i % kPartialSums`.
constexpr int kPartialSums = 16;
constexpr int kSumVectors = kPartialSums / kLanes;

JITQUANT_INLINE Ints lane_indices() {
  Ints numbers{};
  JITQUANT_UNROLL for (int lane = 0; lane < kLanes; ++lane) { numbers[lane] = lane; }
  return numbers;
}

// Keeps the first `count` lanes of `x`, and sets the others to zero.
JITQUANT_INLINE Floats first_lanes(Floats x, int count) {
  if (count == kLanes) {
    return x;
  }
  return lane_indices() < count ? x : Floats{};
}

// Adds the lanes that are farthest apart first, which continues the order in which `partial_sums_of_row` adds
// whole vectors.
template <int kDistance = kLanes / 2>
JITQUANT_INLINE float horizontal_sum(Floats x) {
  if constexpr (kDistance > 0) {
    return horizontal_sum<kDistance / 2>(x + swap_lanes<kDistance>(x));
  } else {
    return x[0];
  }
}

// Several sums that are accumulated in one pass over a row.
template <int kCount>
struct MultiSum {
  Floats sums[kCount];

  void operator+=(const MultiSum& other) {
    JITQUANT_UNROLL for (int index = 0; index < kCount; ++index) { sums[index] += other.sums[index]; }
  }
};

template <class Sums>
JITQUANT_INLINE Sums add_vectors(Sums (&sums)[kSumVectors]) {
  JITQUANT_UNROLL for (int distance = kSumVectors / 2; distance > 0; distance /= 2) {
    JITQUANT_UNROLL for (int part = 0; part < distance; ++part) { sums[part] += sums[part + distance]; }
  }
  return sums[0];
}

// Calls `sums = add(sums, index, count)` for each vector of a row. `add` must not change the lanes from
// `count` on. The caller completes the sum with `horizontal_sum`.
template <class Sums, class Add>
JITQUANT_INLINE Sums partial_sums_of_row(int64_t length, Add add) {
  Sums sums[kSumVectors] = {};
  int64_t start = 0;
  for (; start + kPartialSums <= length; start += kPartialSums) {
    JITQUANT_UNROLL for (int part = 0; part < kSumVectors; ++part) {
      sums[part] = add(sums[part], start + int64_t{part} * kLanes, kLanes);
    }
  }
  JITQUANT_UNROLL for (int part = 0; part < kSumVectors; ++part) {
    const int64_t pos = start + int64_t{part} * kLanes;
    if (pos < length) {
      sums[part] = add(sums[part], pos, length - pos < kLanes ? static_cast<int>(length - pos) : kLanes);
    }
  }
  return add_vectors(sums);
}

// This calls `sums = add(sums, index)` for a range whose ends are multiples of kPartialSums. It completes one
// vector of partial sums before it starts the next, and so needs fewer registers.
template <class Sums, class Add>
JITQUANT_INLINE Sums partial_sums_in_turn(int64_t begin, int64_t end, Add add) {
  Sums sums[kSumVectors];
  for (int part = 0; part < kSumVectors; ++part) {
    Sums sum{};
    for (int64_t pos = begin + int64_t{part} * kLanes; pos < end; pos += kPartialSums) {
      sum = add(sum, pos);
    }
    sums[part] = sum;
  }
  return add_vectors(sums);
}

template <class Add>
JITQUANT_INLINE float sum_row(int64_t length, Add add) {
  return horizontal_sum(partial_sums_of_row<Floats>(length, add));
}

JITQUANT_INLINE float horizontal_max(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return maximum(a, b); })[0];
}

// Reduces each of kLanes vectors, and returns the result for vector i in lane i. It combines lanes in the
// order of `horizontal_sum`.
template <int kDistance = kLanes / 2, class Combine>
JITQUANT_INLINE Floats reduce_each(const Floats* vectors, Combine combine) {
  if constexpr (kDistance > 0) {
    const Ints is_later = (lane_indices() & kDistance) != 0;
    Floats halved[kDistance];
    JITQUANT_UNROLL for (int index = 0; index < kDistance; ++index) {
      const Floats first = vectors[index];
      const Floats second = vectors[index + kDistance];
      halved[index] = combine(is_later ? second : first, swap_lanes<kDistance>(is_later ? first : second));
    }
    return reduce_each<kDistance / 2>(halved, combine);
  } else {
    return vectors[0];
  }
}

JITQUANT_INLINE Floats sum_each(const Floats* vectors) {
  return reduce_each(vectors, [](Floats a, Floats b) { return a + b; });
}

// Tracks the largest absolute value. It compares bit patterns as integers, so infinity is above every finite
// value, and NaN is above infinity.
class AbsMax {
 public:
  JITQUANT_INLINE void update(Floats x) { absmax_ = larger(absmax_, absolute(x)); }
  template <int kCount>
  JITQUANT_INLINE void update(const Floats (&vectors)[kCount]) {
    Floats largest[kCount];
    JITQUANT_UNROLL for (int index = 0; index < kCount; ++index) {
      largest[index] = absolute(vectors[index]);
    }
    JITQUANT_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
      JITQUANT_UNROLL for (int index = 0; index < kCount - distance; index += 2 * distance) {
        largest[index] = larger(largest[index], largest[index + distance]);
      }
    }
    absmax_ = larger(absmax_, largest[0]);
  }
  [[nodiscard]] JITQUANT_INLINE float value() const { return reduce(absmax_, larger)[0]; }

  // This compares two vectors of absolute values.
  static constexpr auto larger = [](Floats a, Floats b) {
    return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
  };

 private:
  Floats absmax_{};
};

}  // namespace turbo::JITQUANT_ISA
