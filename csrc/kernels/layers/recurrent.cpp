#include "layers/recurrent.h"

#include "layers/dynamic_linear.h"
#include "layers/instruction_sets.h"

namespace turbo {

void run_steps(const RecurrentLayer& layer) {
  const int64_t features = layer.hidden_weights.shape().inputs;
  const int64_t gates = layer.hidden_weights.shape().outputs;
  const auto take_step = layer.cell == nullptr ? kernels().step_gru : kernels().step_lstm;
  const Scratch<float> hidden_gates(layer.batch * gates);
  for (int64_t count = 0; count < layer.steps; ++count) {
    const int64_t first_row = (layer.is_reversed ? layer.steps - 1 - count : count) * layer.batch;
    multiply_dynamically({layer.hidden,
                          layer.batch,
                          {nullptr, false, features},
                          layer.hidden_weights,
                          {},
                          false,
                          nullptr,
                          hidden_gates.data()});
    in_parallel(2 * layer.batch * gates, [&](Share share) {
      const Range own = share.of(layer.batch);
      for (int64_t sample = own.begin; sample < own.end; ++sample) {
        float* hidden = layer.hidden + sample * features;
        float* cell = layer.cell == nullptr ? nullptr : layer.cell + sample * features;
        take_step({layer.input_gates + (first_row + sample) * gates, &hidden_gates[sample * gates], hidden,
                   cell, features});
        std::copy_n(hidden, features, layer.y + (first_row + sample) * features);
      }
    });
  }
}

}  // namespace turbo
