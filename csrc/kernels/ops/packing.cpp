// The ops that pack weights when a model is loaded, and unpack them when it is saved.
#include "ops/arguments.h"
#include "ops/pack_memory.h"

namespace turbo {

namespace {

Array dense(const Tensor& tensor, ScalarType dtype, const Sizes& sizes, const char* name) {
  return Array(tensor, dtype, name).require_sizes(sizes, name).contiguous();
}

template <class Unpacked>
Tensor packed_from(const WeightShape& shape, const Unpacked& unpacked) {
  const Array packed = empty_pack(shape.packed_bytes());
  pack(shape, unpacked, packed.data<uint8_t>());
  return packed.tensor();
}

Tensor pack_8bit(const Tensor& weight, const Tensor& scale, const Tensor& bias, int64_t groups) {
  const Array quantized = Array(weight, ScalarType::Char, "weight").contiguous();
  const Sizes& sizes = quantized.sizes();
  const auto axes = static_cast<int32_t>(quantized.rank() - 2);
  require(axes >= 0 && axes <= 3, "weight must have 2 to 5 axes, but has the sizes ", sizes, ".");
  WeightShape shape{8, sizes[0], sizes[1], groups, axes};
  if (axes > 0) {
    shape.depth = axes == 3 ? static_cast<int32_t>(sizes[2]) : 0;
    shape.height = element_count({sizes.begin() + 2, sizes.end() - 1});
    shape.width = sizes.back();
  }
  shape.check();
  const Array scales = dense(scale, kFloat32, {shape.outputs}, "scale");
  const Array biases = dense(bias, kFloat32, {shape.outputs}, "bias");
  return packed_from(shape, UnpackedWeights8<ConstPointer>{quantized.data<int8_t>(), scales.data<float>(),
                                                           biases.data<float>()});
}

std::tuple<Tensor, Tensor, Tensor, int64_t> unpack_8bit(const Tensor& tensor) {
  const PackedArgument packed(tensor);
  const WeightShape& shape = packed.weights.shape();
  require(shape.bits == 8, "these weights have 4 bits, so unpack_4bit gives them back.");
  const Array quantized = Array::empty(packed.weight_sizes(), ScalarType::Char);
  const Array scale = Array::empty({shape.outputs}, kFloat32);
  const Array bias = Array::empty({shape.outputs}, kFloat32);
  packed.weights.unpack(
      UnpackedWeights8<MutablePointer>{quantized.data<int8_t>(), scale.data<float>(), bias.data<float>()});
  return {quantized.tensor(), scale.tensor(), bias.tensor(), shape.groups};
}

Tensor pack_4bit(const Tensor& weight, const Tensor& scale, const Tensor& zero_point, const Tensor& bias,
                 int64_t features) {
  const Array given(weight);
  const WeightShape shape{4, given.rank() == 0 ? 0 : given.sizes()[0], features};
  shape.check();
  const Sizes per_group = {shape.outputs, divide_up(features, kInt4GroupSize)};
  const Array quantized = dense(weight, kUInt8, {shape.outputs, divide_up(features, 2)}, "weight");
  const Array scales = dense(scale, ScalarType::BFloat16, per_group, "scale");
  const Array zero_points = dense(zero_point, ScalarType::BFloat16, per_group, "zero_point");
  const Array biases = dense(bias, kFloat32, {shape.outputs}, "bias");
  return packed_from(shape,
                     UnpackedWeights4<ConstPointer>{quantized.data<uint8_t>(), scales.data<uint16_t>(),
                                                    zero_points.data<uint16_t>(), biases.data<float>()});
}

std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t> unpack_4bit(const Tensor& tensor) {
  const PackedArgument packed(tensor);
  const WeightShape& shape = packed.weights.shape();
  require(shape.bits == 4, "these weights have 8 bits, so unpack gives them back.");
  const Sizes per_group = {shape.outputs, divide_up(shape.inputs, kInt4GroupSize)};
  const Array quantized = Array::empty({shape.outputs, divide_up(shape.inputs, 2)}, kUInt8);
  const Array scale = Array::empty(per_group, ScalarType::BFloat16);
  const Array zero_point = Array::empty(per_group, ScalarType::BFloat16);
  const Array bias = Array::empty({shape.outputs}, kFloat32);
  packed.weights.unpack(UnpackedWeights4<MutablePointer>{quantized.data<uint8_t>(), scale.data<uint16_t>(),
                                                         zero_point.data<uint16_t>(), bias.data<float>()});
  return {quantized.tensor(), scale.tensor(), zero_point.tensor(), bias.tensor(), shape.inputs};
}

bool is_pair_safe(const Tensor& packed) { return PackedArgument(packed).weights.is_pair_safe(); }

Sizes weight_sizes(const Tensor& packed) { return PackedArgument(packed).weight_sizes(); }

const Op kOps[] = {
    {"pack(Tensor weight, Tensor scale, Tensor bias, int groups) -> Tensor", TORCH_BOX(&pack_8bit)},
    {"unpack(Tensor packed) -> (Tensor, Tensor, Tensor, int)", TORCH_BOX(&unpack_8bit)},
    {"pack_4bit(Tensor weight, Tensor scale, Tensor zero_point, Tensor bias, int features) -> Tensor",
     TORCH_BOX(&pack_4bit)},
    {"unpack_4bit(Tensor packed) -> (Tensor, Tensor, Tensor, Tensor, int)", TORCH_BOX(&unpack_4bit)},
    {"is_pair_safe(Tensor packed) -> bool", TORCH_BOX(&is_pair_safe)},
    {"weight_sizes(Tensor packed) -> int[]", TORCH_BOX(&weight_sizes)},
};

}  // namespace

}  // namespace turbo
