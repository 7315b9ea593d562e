// Statistics of floats: their extremes, and the moments of each channel.
#pragma once

#include "compute/elementwise.h"
#include "compute/reductions.h"

namespace turbo::JITQUANT_ISA {

// It compares bit patterns. As unsigned numbers they order the negative floats, and as signed ones the
// others. NaN is then beyond the infinity of its sign.
JITQUANT_KERNEL Extremes find_extremes(const float* x, int64_t count) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Words lowest[2] = {Words(splat(-0.F)), Words(splat(-0.F))};
  Ints highest[2] = {};
  const auto update = [&](int part, Floats values) {
    lowest[part] = larger(lowest[part], Words(values));
    highest[part] = larger(highest[part], Ints(values));
  };
  for (; count >= 2 * kLanes; count -= 2 * kLanes, x += 2 * kLanes) {
    update(0, load<Floats>(x));
    update(1, load<Floats>(x + kLanes));
  }
  for_each_vector(count, [&](int64_t pos, int lanes) { update(0, load_floats(x + pos, lanes)); });
  const auto farthest = [](Floats magnitudes) { return reduce(magnitudes, AbsMax::larger)[0]; };
  return {-farthest(absolute(Floats(larger(lowest[0], lowest[1])))),
          farthest(Floats(larger(highest[0], highest[1])))};
}

JITQUANT_KERNEL void sum_moments(const MomentParams params) {
  for_each_part(0, params.channels, [&](int64_t channel, auto vectors, int count) {
    constexpr int kVectors = decltype(vectors)::value;
    Floats shifts[kVectors];
    Floats sums[kVectors] = {};
    Floats squares[kVectors] = {};
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      shifts[vector] = load_floats(params.shifts + channel + vector * kLanes, count);
    }
    for (int64_t row = 0; row < params.rows; ++row) {
      JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const Floats x =
            load_floats(params.x + row * params.channels + channel + vector * kLanes, count) - shifts[vector];
        sums[vector] += x;
        squares[vector] = fmadd(x, x, squares[vector]);
      }
    }
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      store_floats(params.sums + channel + vector * kLanes, sums[vector], count);
      store_floats(params.squares + channel + vector * kLanes, squares[vector], count);
    }
  });
}

}  // namespace turbo::JITQUANT_ISA
