// The steps of one direction of one LSTM or GRU layer.
#pragma once

#include "layers/weights.h"

namespace turbo {

// All arrays are dense. The states start as given, and end as they are after the last step.
struct RecurrentLayer {
  // [steps, batch, gates * features]: what each step's input adds to the gates.
  const float* input_gates;
  int64_t steps;
  int64_t batch;
  Weights hidden_weights;
  bool is_reversed;
  float* hidden;
  // Null for a GRU.
  float* cell;
  // [steps, batch, features]: the hidden state after each step.
  float* y;
};

void run_steps(const RecurrentLayer& layer);

}  // namespace turbo
