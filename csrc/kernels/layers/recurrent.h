// Runs all time steps of one direction of one LSTM or GRU layer.
#pragma once

#include "layers/packed_weights.h"

namespace turbo {

// All arrays are contiguous. `hidden` and `cell` hold the initial state, and are updated in place.
struct RecurrentLayer {
  // The input's projection for each step, as [steps, batch, gates * features].
  const float* input_gates;
  int64_t steps;
  int64_t batch;
  PackedWeights hidden_weights;
  bool is_reversed;
  float* hidden;
  // This is null for a GRU.
  float* cell;
  // The hidden state after each step, as [steps, batch, features].
  float* y;
};

void run_recurrent(const RecurrentLayer& layer);

}  // namespace turbo
