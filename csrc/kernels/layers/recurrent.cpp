#include "layers/recurrent.h"

#include "layers/dynamic_linear.h"
#include "layers/isa.h"

namespace turbo {

void run_recurrent(const RecurrentLayer& layer) {
  const int64_t features = layer.hidden_weights.shape().inputs;
  const int64_t gates = layer.hidden_weights.shape().outputs;
  const auto take_step = layer.cell == nullptr ? kernels().gru_step : kernels().lstm_step;
  const Scratch<float> hidden_gates(layer.batch * gates);
  for (int64_t count = 0; count < layer.steps; ++count) {
    const int64_t first_row = (layer.is_reversed ? layer.steps - 1 - count : count) * layer.batch;
    run_dynamic_linear({layer.hidden,
                        layer.batch,
                        {nullptr, false, features},
                        layer.hidden_weights,
                        {},
                        false,
                        nullptr,
                        hidden_gates.data()});
    parallel_run(2 * layer.batch * gates, [&](Shard shard) {
      const Range range = shard.range_of(layer.batch);
      for (int64_t sample = range.begin; sample < range.end; ++sample) {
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
