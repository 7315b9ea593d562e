// Float kernels that work on one row: norms, rotary embedding and the gates of recurrent layers.
#pragma once

#include <cmath>

#include "compute/curves.h"
#include "compute/float_sums.h"
#include "kernels.h"

namespace turbo::JITQUANT_SET {

// The mean of a row's first few elements. Squares about it do not cancel, as those about zero may.
JITQUANT_INLINE float rough_mean(const float* x, int64_t length) {
  const int64_t few = length < kPartialSums ? length : kPartialSums;
  const auto add = [=](Floats sums, int64_t at, int count) { return sums + load_floats(x + at, count); };
  return sum_along(few, add) / static_cast<float>(few);
}

JITQUANT_KERNEL bool normalize(const Normalization& task) {
  const Normalization row = task;
  const auto features = static_cast<float>(row.features);
  const float* x = row.x;
  if (row.residual != nullptr) {
    float* sum = row.sum == nullptr ? row.result : row.sum;
    for_each_vector(row.features, [&](int64_t at, int count) {
      store_floats(sum + at, load_floats(x + at, count) + load_floats(row.residual + at, count), count);
    });
    x = sum;
  }
  const float origin = row.is_centred ? rough_mean(x, row.features) : 0;
  const auto add = [=](Several<2> moments, int64_t at, int count) {
    const Floats near = first_lanes(load_floats(x + at, count) - origin, count);
    return Several<2>{moments.sums[0] + near, multiply_add(near, near, moments.sums[1])};
  };
  const auto moments = sums_along<Several<2>>(row.features, add);
  const float mean = row.is_centred ? add_lanes(moments.sums[0]) / features : 0;
  const float square = add_lanes(moments.sums[1]) / features;
  const float gain = 1 / std::sqrt((square > mean * mean ? square - mean * mean : 0) + row.eps);
  for_each_vector(row.features, [&](int64_t at, int count) {
    const Floats unit = (load_floats(x + at, count) - origin - mean) * gain;
    const Floats scaled = row.weight == nullptr ? unit : unit * load_floats(row.weight + at, count);
    store_floats(row.result + at, row.bias == nullptr ? scaled : scaled + load_floats(row.bias + at, count),
                 count);
  });
  return square < INFINITY;
}

JITQUANT_KERNEL void turn_pairs(const float* x, const float* cos, const float* sin, int64_t half, float* y) {
  for_each_vector(half, [=](int64_t at, int count) {
    const int64_t later = at + half;
    const Floats first = load_floats(x + at, count);
    const Floats second = load_floats(x + later, count);
    store_floats(y + at, first * load_floats(cos + at, count) - second * load_floats(sin + at, count), count);
    store_floats(y + later,
                 second * load_floats(cos + later, count) + first * load_floats(sin + later, count), count);
  });
}

JITQUANT_KERNEL void step_lstm(const RecurrentStep& step) {
  for_each_vector(step.features, [=](int64_t at, int count) {
    const auto gate = [=](int index) {
      const int64_t start = index * step.features + at;
      return load_floats(step.input_gates + start, count) + load_floats(step.hidden_gates + start, count);
    };
    const Floats kept = sigmoid(gate(1)) * load_floats(step.cell + at, count);
    const Floats cell = kept + sigmoid(gate(0)) * hyperbolic_tangent(gate(2));
    store_floats(step.cell + at, cell, count);
    store_floats(step.hidden + at, sigmoid(gate(3)) * hyperbolic_tangent(cell), count);
  });
}

JITQUANT_KERNEL void step_gru(const RecurrentStep& step) {
  for_each_vector(step.features, [=](int64_t at, int count) {
    const auto part = [=](const float* gates, int index) {
      return load_floats(gates + index * step.features + at, count);
    };
    const Floats reset = sigmoid(part(step.input_gates, 0) + part(step.hidden_gates, 0));
    const Floats update = sigmoid(part(step.input_gates, 1) + part(step.hidden_gates, 1));
    const Floats fresh = hyperbolic_tangent(part(step.input_gates, 2) + reset * part(step.hidden_gates, 2));
    store_floats(step.hidden + at, (load_floats(step.hidden + at, count) - fresh) * update + fresh, count);
  });
}

}  // namespace turbo::JITQUANT_SET
