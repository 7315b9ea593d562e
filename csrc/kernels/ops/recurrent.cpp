// The op that runs the steps of an LSTM or a GRU.
#include "layers/recurrent.h"

#include <tuple>

#include "ops/arguments.h"

namespace turbo {

namespace {

Array copy_of_state(const Tensor& tensor, const Sizes& sizes, const char* name) {
  const Array given = Array(tensor, kFloat32, name).require_sizes(sizes, name).contiguous();
  Array state = Array::empty(sizes, kFloat32);
  std::copy_n(given.data<float>(), given.count(), state.data<float>());
  return state;
}

// Returns the hidden state after each step, and the final hidden and cell states. Only an LSTM has a cell
// state.
std::tuple<Tensor, Tensor, std::optional<Tensor>> recurrent(const Tensor& gates, const Tensor& hidden,
                                                            const std::optional<Tensor>& cell,
                                                            const Tensor& packed, bool is_reversed) {
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  const int64_t count = cell ? 4 : 3;
  require(shape.window_axes == 0 && shape.groups == 1 && shape.outputs == count * shape.inputs,
          "the weights of this recurrent layer must have ", count, " rows for each column.");
  const Array inputs = Array(gates, kFloat32, "gates").contiguous();
  require(inputs.rank() == 3 && inputs.sizes()[0] > 0,
          "a recurrent layer needs a sequence of one batch or more, but its gates have the sizes ",
          inputs.sizes(), ".");
  const int64_t steps = inputs.sizes()[0];
  const int64_t batch = inputs.sizes()[1];
  inputs.require_sizes({steps, batch, shape.outputs}, "gates");
  const Array last_hidden = copy_of_state(hidden, {batch, shape.inputs}, "the hidden state");
  std::optional<Array> last_cell;
  if (cell) {
    last_cell = copy_of_state(*cell, {batch, shape.inputs}, "the cell state");
  }
  const Array y = Array::empty({steps, batch, shape.inputs}, kFloat32);
  if (batch > 0) {
    run_recurrent({inputs.data<float>(), steps, batch, weights.weights, is_reversed,
                   last_hidden.data<float>(), last_cell ? last_cell->data<float>() : nullptr,
                   y.data<float>()});
  }
  return {y.tensor(), last_hidden.tensor(), last_cell ? std::optional(last_cell->tensor()) : std::nullopt};
}

const Op kOps[] = {
    {"recurrent(Tensor gates, Tensor hidden, Tensor? cell, Tensor packed, bool reverse) -> (Tensor, Tensor, "
     "Tensor?)",
     TORCH_BOX(&recurrent)},
};

}  // namespace

}  // namespace turbo
