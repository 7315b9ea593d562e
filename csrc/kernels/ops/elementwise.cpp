// The elementwise ops, and concatenation.
#include "ops/elementwise.h"

#include "ops/exported.h"

namespace turbo {

namespace {

Sizes broadcast_sizes(const Sizes& first, const Sizes& second) {
  Sizes sizes = first.size() >= second.size() ? first : second;
  const Sizes& shorter = first.size() >= second.size() ? second : first;
  auto size = sizes.rbegin();
  for (auto other = shorter.rbegin(); other != shorter.rend(); ++other, ++size) {
    require(*size == *other || *size == 1 || *other == 1, "the sizes ", first, " and ", second,
            " do not broadcast.");
    *size = *size == 1 ? *other : *size;
  }
  return sizes;
}

StridedInput broadcast(const MaybeQuantized* values, const Sizes& sizes) {
  if (values == nullptr) {
    return {};
  }
  const Array& array = values->array;
  Sizes strides(sizes.size());
  for (int64_t axis = 0; axis < array.rank(); ++axis) {
    strides[sizes.size() - array.rank() + axis] = array.sizes()[axis] == 1 ? 0 : array.strides()[axis];
  }
  return {values->input(), strides};
}

Tensor quantize(const Tensor& x, double scale, int64_t zero_point) {
  return elementwise_op({Array(x, kFloat32, "x"), {}}, nullptr, nullptr, {}, {scale, zero_point})
      .array.tensor();
}

Tensor dequantize(const Tensor& x, double scale, int64_t zero_point) {
  return elementwise_op({Array(x, kUInt8, "x"), qparams_of(scale, zero_point)}, nullptr, nullptr, {}, {})
      .array.tensor();
}

Tensor activate(const Tensor& x, double x_scale, int64_t x_zero_point, StringHandle name, double alpha,
                double beta, std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const MaybeQuantized values = values_of(x, x_scale, x_zero_point, "x");
  return elementwise_op(values, nullptr, nullptr, activation, {scale, zero_point}).array.tensor();
}

template <bool kMultiplies>
Tensor arithmetic(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& other,
                  double other_scale, int64_t other_zero_point, StringHandle name, double alpha, double beta,
                  std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const MaybeQuantized first = values_of(x, x_scale, x_zero_point, "x");
  const MaybeQuantized second = values_of(other, other_scale, other_zero_point, "other");
  const MaybeQuantized* factor = kMultiplies ? &second : nullptr;
  const MaybeQuantized* addend = kMultiplies ? nullptr : &second;
  return elementwise_op(first, factor, addend, activation, {scale, zero_point}).array.tensor();
}

Tensor affine(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& gain, const Tensor& bias,
              StringHandle name, double alpha, double beta, std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const MaybeQuantized values = values_of(x, x_scale, x_zero_point, "x");
  const MaybeQuantized factor{Array(gain, kFloat32, "gain"), {}};
  const MaybeQuantized addend{Array(bias, kFloat32, "bias"), {}};
  return elementwise_op(values, &factor, &addend, activation, {scale, zero_point}).array.tensor();
}

Tensor cat(const std::vector<Tensor>& tensors, const std::vector<double>& scales, const Sizes& zero_points,
           int64_t dim, double scale, int64_t zero_point) {
  require(!tensors.empty() && scales.size() == tensors.size() && zero_points.size() == tensors.size(),
          "cat needs some parts, with a scale and a zero point for each.");
  std::vector<MaybeQuantized> parts;
  parts.reserve(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    parts.push_back(values_of(tensors[index], scales[index], zero_points[index], "a part"));
  }
  return cat_op(std::move(parts), dim, qparams_of(scale, zero_point)).array.tensor();
}

#define JITQUANT_ELEMENTWISE_SCHEMA JITQUANT_ACTIVATION_SCHEMA ", " JITQUANT_OUTPUT_SCHEMA ") -> Tensor"
#define JITQUANT_BINARY_SCHEMA \
  JITQUANT_OPERAND_SCHEMA("x") ", " JITQUANT_OPERAND_SCHEMA("other") ", " JITQUANT_ELEMENTWISE_SCHEMA

const ExportedOp kOps[] = {
    {"quantize(Tensor x, float scale, int zero_point) -> Tensor", overloads<TORCH_BOX(&quantize)>()},
    {"dequantize(Tensor x, float scale, int zero_point) -> Tensor", overloads<TORCH_BOX(&dequantize)>()},
    {"activate(" JITQUANT_OPERAND_SCHEMA("x") ", " JITQUANT_ELEMENTWISE_SCHEMA,
     overloads<TORCH_BOX(&activate)>()},
    {"add(" JITQUANT_BINARY_SCHEMA, overloads<TORCH_BOX(&arithmetic<false>)>()},
    {"multiply(" JITQUANT_BINARY_SCHEMA, overloads<TORCH_BOX(&arithmetic<true>)>()},
    {"affine(" JITQUANT_OPERAND_SCHEMA("x") ", Tensor gain, Tensor bias, " JITQUANT_ELEMENTWISE_SCHEMA,
     overloads<TORCH_BOX(&affine)>()},
    {"cat(Tensor[] parts, float[] scales, int[] zero_points, int dim, float scale, int zero_point) -> Tensor",
     overloads<TORCH_BOX(&cat)>()},
};

}  // namespace

MaybeQuantized elementwise_op(const MaybeQuantized& x, const MaybeQuantized* factor,
                              const MaybeQuantized* addend, const Activation& activation,
                              const OutputSpec& output_spec) {
  Sizes sizes = x.array.sizes();
  const MaybeQuantized* largest = &x;
  for (const MaybeQuantized* other : {factor, addend}) {
    if (other != nullptr) {
      sizes = broadcast_sizes(sizes, other->array.sizes());
      largest = other->array.count() > largest->array.count() ? other : largest;
    }
  }
  MaybeQuantized y = output_spec.make(sizes, dense_strides(sizes, broadcast(largest, sizes).strides));
  run_elementwise({sizes, broadcast(&x, sizes), broadcast(factor, sizes), broadcast(addend, sizes),
                   activation, y.output(), y.array.strides()});
  return y;
}

MaybeQuantized cat_op(std::vector<MaybeQuantized> parts, int64_t dim, const QParams& qparams) {
  // As in torch, an empty 1-d tensor can be concatenated with a tensor of any shape.
  const auto is_skipped = [](const MaybeQuantized& part) { return part.array.sizes() == Sizes{0}; };
  if (!std::all_of(parts.begin(), parts.end(), is_skipped)) {
    parts.erase(std::remove_if(parts.begin(), parts.end(), is_skipped), parts.end());
  }
  const Array* largest = &parts[0].array;
  const int64_t rank = largest->rank();
  require(dim >= -rank && dim < rank, "cat cannot join tensors of ", rank, " axes along axis ", dim, ".");
  const int64_t axis = dim < 0 ? dim + rank : dim;
  Sizes sizes = largest->sizes();
  int64_t length = 0;
  for (const MaybeQuantized& part : parts) {
    sizes[axis] = part.array.rank() == rank ? part.array.sizes()[axis] : 0;
    part.array.require_sizes(sizes, "a part");
    length += sizes[axis];
    largest = part.array.count() > largest->count() ? &part.array : largest;
  }
  sizes[axis] = length;
  MaybeQuantized y = OutputSpec(qparams).make(sizes, dense_strides(sizes, largest->strides()));
  int64_t first = 0;
  for (const MaybeQuantized& part : parts) {
    const Sizes& part_sizes = part.array.sizes();
    const MaybeQuantized slice{y.array.narrowed(axis, first, part_sizes[axis]), y.qparams};
    run_elementwise(
        {part_sizes, broadcast(&part, part_sizes), {}, {}, {}, slice.output(), y.array.strides()});
    first += part_sizes[axis];
  }
  return y;
}

MaybeQuantized PostOpArguments::run(const Sizes& sizes, const Sizes& strides,
                                    const std::function<void(const PostOps&)>& compute) const {
  if (residual && residual->array.sizes() != sizes) {
    const MaybeQuantized without_residual =
        PostOpArguments{residual_last ? activation : Activation{}, {}, {}}.run(sizes, strides, compute);
    return elementwise_op(without_residual, nullptr, &*residual, residual_last ? Activation{} : activation,
                          output_spec);
  }
  MaybeQuantized y = output_spec.make(sizes, strides);
  std::optional<MaybeQuantized> restrided;
  if (residual) {
    restrided = {residual->array.with_strides(strides), residual->qparams};
  }
  compute({activation, y.output(), restrided ? restrided->input() : InputView{}, residual_last});
  return y;
}

}  // namespace turbo
