// The ops for a generator's head. No exported program holds them.
#include "layers/shortlist.h"

#include "ops/arguments.h"
#include "ops/pack_memory.h"

namespace turbo {

namespace {

void require_8bit_linear(const WeightShape& shape) {
  require(shape.bits == 8 && shape.window_axes == 0,
          "a shortlist needs the 8-bit weights of a linear layer.");
}

Tensor high_nibbles(const Tensor& packed) {
  const PackedArgument weights(packed);
  require_8bit_linear(weights.weights.shape());
  const Array nibbles = empty_pack(high_nibble_bytes(weights.weights.shape()));
  pack_high_nibbles(weights.weights, nibbles.data<uint8_t>());
  return nibbles.tensor();
}

// Numbers in `excluded` that are no output's index are ignored, as padding has those.
Tensor shortlisted_linear(const Tensor& x, const Tensor& packed, const std::optional<Tensor>& factors,
                          bool is_rotated, const Tensor& nibbles, int64_t best,
                          const std::optional<Tensor>& excluded) {
  const PackedArgument weights(packed);
  const WeightShape& shape = weights.weights.shape();
  require_8bit_linear(shape);
  require(best > 0, "a shortlist has at least one output, not ", best, ".");
  const Array plane =
      Array(nibbles, kUInt8, "nibbles").require_sizes({high_nibble_bytes(shape)}, "nibbles").contiguous();
  const Array rows = Array(x, kFloat32, "x").contiguous();
  const RowTransformArgument transform(factors, is_rotated, shape.inputs);
  std::vector<uint8_t> is_excluded(shape.outputs);
  if (excluded) {
    const Array indices = Array(*excluded, ScalarType::Long, "excluded").contiguous();
    std::for_each_n(indices.data<int64_t>(), indices.count(), [&](int64_t index) {
      if (index >= 0 && index < shape.outputs) {
        is_excluded[index] = 1;
      }
    });
  }
  const Array y = Array::empty(weights.result_sizes(rows), kFloat32);
  run_shortlisted_linear({rows.data<float>(),
                          rows.count() / shape.inputs,
                          transform.row,
                          weights.weights,
                          {},
                          false,
                          nullptr,
                          y.data<float>()},
                         {plane.data<uint8_t>(), best, is_excluded.data()});
  return y.tensor();
}

const Op kOps[] = {
    {"high_nibbles(Tensor packed) -> Tensor", TORCH_BOX(&high_nibbles)},
    {"shortlisted_linear(Tensor x, Tensor packed, Tensor? factors, bool rotated, Tensor nibbles, int best, "
     "Tensor? excluded) -> Tensor",
     TORCH_BOX(&shortlisted_linear)},
};

}  // namespace

}  // namespace turbo
