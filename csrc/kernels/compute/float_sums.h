// Sums and maxima of floats that come out the same for any number of lanes.
#pragma once

#include "simd/simd.h"

namespace turbo::JITQUANT_SET {

// A sum along a row is kept as this many partial sums, one for each position modulo it.
constexpr int kPartialSums = 16;
constexpr int kSumVectors = kPartialSums / kLanes;

JITQUANT_INLINE Ints lane_numbers() {
  Ints numbers{};
  JITQUANT_UNROLL for (int lane = 0; lane < kLanes; ++lane) { numbers[lane] = lane; }
  return numbers;
}

// The first `count` lanes of `x`, and zeros in the others.
JITQUANT_INLINE Floats first_lanes(Floats x, int count) {
  if (count == kLanes) {
    return x;
  }
  return lane_numbers() < count ? x : Floats{};
}

// The farthest lanes first, which goes on from how whole vectors are added.
template <int kDistance = kLanes / 2>
JITQUANT_INLINE float add_lanes(Floats x) {
  if constexpr (kDistance > 0) {
    return add_lanes<kDistance / 2>(x + exchange<kDistance>(x));
  } else {
    return x[0];
  }
}

// Several sums that are taken along a row together.
template <int kCount>
struct Several {
  Floats sums[kCount];

  void operator+=(const Several& other) {
    JITQUANT_UNROLL for (int index = 0; index < kCount; ++index) { sums[index] += other.sums[index]; }
  }
};

// Adds up a row, by `sums = add(sums, index, count)` for each vector. That must leave lanes past `count`
// alone. What is left to do is `add_lanes`.
template <class Sums, class Add>
JITQUANT_INLINE Sums sums_along(int64_t length, Add add) {
  Sums sums[kSumVectors] = {};
  int64_t start = 0;
  for (; start + kPartialSums <= length; start += kPartialSums) {
    JITQUANT_UNROLL for (int part = 0; part < kSumVectors; ++part) {
      sums[part] = add(sums[part], start + int64_t{part} * kLanes, kLanes);
    }
  }
  JITQUANT_UNROLL for (int part = 0; part < kSumVectors; ++part) {
    const int64_t at = start + int64_t{part} * kLanes;
    if (at < length) {
      sums[part] = add(sums[part], at, length - at < kLanes ? static_cast<int>(length - at) : kLanes);
    }
  }
  JITQUANT_UNROLL for (int distance = kSumVectors / 2; distance > 0; distance /= 2) {
    JITQUANT_UNROLL for (int part = 0; part < distance; ++part) { sums[part] += sums[part + distance]; }
  }
  return sums[0];
}

template <class Add>
JITQUANT_INLINE float sum_along(int64_t length, Add add) {
  return add_lanes(sums_along<Floats>(length, add));
}

JITQUANT_INLINE float greatest_lane(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return greater(a, b); })[0];
}

// The largest magnitude seen. Magnitudes are ordered as their bits are, with infinity and then NaN on top.
class Largest {
 public:
  JITQUANT_INLINE void see(Floats x) { largest_ = larger(largest_, magnitude(x)); }
  [[nodiscard]] JITQUANT_INLINE float value() const { return reduce(largest_, larger)[0]; }

 private:
  static Floats larger(Floats a, Floats b) { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }

  Floats largest_{};
};

}  // namespace turbo::JITQUANT_SET
