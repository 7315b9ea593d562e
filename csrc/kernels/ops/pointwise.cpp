// The ops that treat each element alone.
#include "ops/pointwise.h"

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

Strided broadcast(const Values* values, const Sizes& sizes) {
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
  return combined({Array(x, kFloats, "x"), {}}, nullptr, nullptr, {}, {scale, zero_point}).array.tensor();
}

Tensor dequantize(const Tensor& x, double scale, int64_t zero_point) {
  return combined({Array(x, kLevels, "x"), grid_of(scale, zero_point)}, nullptr, nullptr, {}, {})
      .array.tensor();
}

Tensor activate(const Tensor& x, double x_scale, int64_t x_zero_point, StringHandle name, double alpha,
                double beta, std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const Values values = values_of(x, x_scale, x_zero_point, "x");
  return combined(values, nullptr, nullptr, activation, {scale, zero_point}).array.tensor();
}

template <bool kMultiplies>
Tensor arithmetic(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& other,
                  double other_scale, int64_t other_zero_point, StringHandle name, double alpha, double beta,
                  std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const Values first = values_of(x, x_scale, x_zero_point, "x");
  const Values second = values_of(other, other_scale, other_zero_point, "other");
  const Values* factor = kMultiplies ? &second : nullptr;
  const Values* addend = kMultiplies ? nullptr : &second;
  return combined(first, factor, addend, activation, {scale, zero_point}).array.tensor();
}

Tensor affine(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& gain, const Tensor& bias,
              StringHandle name, double alpha, double beta, std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const Values values = values_of(x, x_scale, x_zero_point, "x");
  const Values factor{Array(gain, kFloats, "gain"), {}};
  const Values addend{Array(bias, kFloats, "bias"), {}};
  return combined(values, &factor, &addend, activation, {scale, zero_point}).array.tensor();
}

Tensor lookup(const Tensor& x, const Tensor& table) {
  const Array given(x, kLevels, "x");
  const Array entries = Array(table, kLevels, "table").require_sizes({UINT8_MAX + 1}, "table").contiguous();
  const Sizes strides = dense_strides(given.sizes(), given.strides());
  const Array dense = given.with_strides(strides);
  const Array y = Array::empty(given.sizes(), kLevels, strides);
  look_up_levels(dense.data<uint8_t>(), dense.count(), entries.data<uint8_t>(), y.data<uint8_t>());
  return y.tensor();
}

Tensor cat(const std::vector<Tensor>& tensors, const std::vector<double>& scales, const Sizes& zero_points,
           int64_t dim, double scale, int64_t zero_point) {
  require(!tensors.empty() && scales.size() == tensors.size() && zero_points.size() == tensors.size(),
          "cat needs some parts, with a scale and a zero point for each.");
  std::vector<Values> parts;
  for (size_t index = 0; index < tensors.size(); ++index) {
    Values part = values_of(tensors[index], scales[index], zero_points[index], "a part");
    // As in torch, an empty vector joins anything.
    if (part.array.sizes() != Sizes{0} || (parts.empty() && index + 1 == tensors.size())) {
      parts.push_back(std::move(part));
    }
  }
  const Array* largest = &parts[0].array;
  const int64_t rank = largest->rank();
  require(dim >= -rank && dim < rank, "cat cannot join tensors of ", rank, " axes along axis ", dim, ".");
  const int64_t axis = dim < 0 ? dim + rank : dim;
  Sizes sizes = largest->sizes();
  int64_t length = 0;
  for (const Values& part : parts) {
    sizes[axis] = part.array.rank() == rank ? part.array.sizes()[axis] : 0;
    part.array.require_sizes(sizes, "a part");
    length += sizes[axis];
    largest = part.array.count() > largest->count() ? &part.array : largest;
  }
  sizes[axis] = length;
  const Values y = Wanted(scale, zero_point).make(sizes, dense_strides(sizes, largest->strides()));
  int64_t first = 0;
  for (const Values& part : parts) {
    const Sizes& own = part.array.sizes();
    const Values place{y.array.narrowed(axis, first, own[axis]), y.grid};
    compute_pointwise({own, broadcast(&part, own), {}, {}, {}, place.output(), y.array.strides()});
    first += own[axis];
  }
  return y.array.tensor();
}

#define JITQUANT_ENDING_SCHEMA JITQUANT_ACTIVATION_SCHEMA ", " JITQUANT_OUTPUT_SCHEMA ") -> Tensor"
#define JITQUANT_BINARY_SCHEMA \
  JITQUANT_OPERAND_SCHEMA("x") ", " JITQUANT_OPERAND_SCHEMA("other") ", " JITQUANT_ENDING_SCHEMA

const Op kOps[] = {
    {"quantize(Tensor x, float scale, int zero_point) -> Tensor", TORCH_BOX(&quantize)},
    {"dequantize(Tensor x, float scale, int zero_point) -> Tensor", TORCH_BOX(&dequantize)},
    {"activate(" JITQUANT_OPERAND_SCHEMA("x") ", " JITQUANT_ENDING_SCHEMA, TORCH_BOX(&activate)},
    {"add(" JITQUANT_BINARY_SCHEMA, TORCH_BOX(&arithmetic<false>)},
    {"multiply(" JITQUANT_BINARY_SCHEMA, TORCH_BOX(&arithmetic<true>)},
    {"affine(" JITQUANT_OPERAND_SCHEMA("x") ", Tensor gain, Tensor bias, " JITQUANT_ENDING_SCHEMA,
     TORCH_BOX(&affine)},
    {"lookup(Tensor x, Tensor table) -> Tensor", TORCH_BOX(&lookup)},
    {"cat(Tensor[] parts, float[] scales, int[] zero_points, int dim, float scale, int zero_point) -> Tensor",
     TORCH_BOX(&cat)},
};

}  // namespace

Values combined(const Values& x, const Values* factor, const Values* addend, const Activation& activation,
                const Wanted& wanted) {
  Sizes sizes = x.array.sizes();
  const Values* largest = &x;
  for (const Values* other : {factor, addend}) {
    if (other != nullptr) {
      sizes = broadcast_sizes(sizes, other->array.sizes());
      largest = other->array.count() > largest->array.count() ? other : largest;
    }
  }
  Values y = wanted.make(sizes, dense_strides(sizes, broadcast(largest, sizes).strides));
  compute_pointwise({sizes, broadcast(&x, sizes), broadcast(factor, sizes), broadcast(addend, sizes),
                     activation, y.output(), y.array.strides()});
  return y;
}

Values Ending::run(const Sizes& sizes, const Sizes& strides,
                   const std::function<void(const Tail&)>& compute) const {
  if (residual && residual->array.sizes() != sizes) {
    const Values alone =
        Ending{residual_last ? activation : Activation{}, {}, {}}.run(sizes, strides, compute);
    return combined(alone, nullptr, &*residual, residual_last ? Activation{} : activation, wanted);
  }
  Values y = wanted.make(sizes, strides);
  std::optional<Values> laid_alike;
  if (residual) {
    laid_alike = {residual->array.with_strides(strides), residual->grid};
  }
  compute({activation, y.output(), laid_alike ? laid_alike->input() : Input{}, residual_last});
  return y;
}

}  // namespace turbo
