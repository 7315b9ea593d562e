// The gates of one LSTM or GRU time step.
#pragma once

#include "compute/activations.h"
#include "kernels.h"

namespace turbo::JITQUANT_ISA {

JITQUANT_KERNEL void lstm_step(const RecurrentStep& step) {
  for_each_vector(step.features, [=](int64_t pos, int count) {
    const auto gate = [=](int index) {
      const int64_t start = index * step.features + pos;
      return load_floats(step.input_gates + start, count) + load_floats(step.hidden_gates + start, count);
    };
    const Floats retained = sigmoid(gate(1)) * load_floats(step.cell + pos, count);
    const Floats cell = retained + sigmoid(gate(0)) * hyperbolic_tangent(gate(2));
    store_floats(step.cell + pos, cell, count);
    store_floats(step.hidden + pos, sigmoid(gate(3)) * hyperbolic_tangent(cell), count);
  });
}

JITQUANT_KERNEL void gru_step(const RecurrentStep& step) {
  for_each_vector(step.features, [=](int64_t pos, int count) {
    const auto part = [=](const float* gates, int index) {
      return load_floats(gates + index * step.features + pos, count);
    };
    const Floats reset = sigmoid(part(step.input_gates, 0) + part(step.hidden_gates, 0));
    const Floats update = sigmoid(part(step.input_gates, 1) + part(step.hidden_gates, 1));
    const Floats candidate =
        hyperbolic_tangent(part(step.input_gates, 2) + reset * part(step.hidden_gates, 2));
    store_floats(step.hidden + pos, (load_floats(step.hidden + pos, count) - candidate) * update + candidate,
                 count);
  });
}

}  // namespace turbo::JITQUANT_ISA
