// Layer norm and RMS norm, of a tensor or of a sum.
#include "layers/norms.h"

#include <tuple>

#include "ops/elementwise.h"
#include "ops/exported.h"
#include "ops/fallbacks.h"
#include "ops/float_operands.h"

namespace turbo {
namespace {

const float* floats_of(MaybeTensor& x) {
  if (!x) {
    return nullptr;
  }
  make_contiguous(*x);
  return static_cast<const float*>(x->const_data_ptr());
}

bool is_vector(const MaybeTensor& x, int64_t features) {
  return !x || (is_strided_cpu(*x) && x->dim() == 1 && x->numel() == features);
}

// Torch's own ops would keep this layout, and later ops may rely on it.
bool has_channels_last(const Tensor& x) { return x.dim() > 3 && x.size(1) > 1 && x.stride(1) == 1; }

// Returns whether the two have the same rank and features, and broadcast to a sum that is not empty.
bool can_add(const Tensor& x, const Tensor& residual) {
  bool fits = is_strided_cpu(residual) && residual.dim() == x.dim() && residual.numel() > 0;
  for (int64_t axis = 0; fits && axis < x.dim(); ++axis) {
    const bool broadcasts = axis < x.dim() - 1 && (x.size(axis) == 1 || residual.size(axis) == 1);
    fits = broadcasts || x.size(axis) == residual.size(axis);
  }
  return fits;
}

// Returns the normalized tensor and, with `keeps_sum`, `x + residual`. Both are contiguous. An empty `shape`
// skips the check of the normalized shape.
std::tuple<MaybeTensor, MaybeTensor> normalize(const Tensor& x, MaybeTensor residual, const Sizes& shape,
                                               MaybeTensor weight, MaybeTensor bias, double eps,
                                               bool is_centred, bool keeps_sum) {
  if (!is_strided_cpu(x) || x.dim() == 0 || x.numel() == 0 || (keeps_sum && !residual)) {
    return {};
  }
  const int64_t features = x.size(x.dim() - 1);
  const bool has_shape = shape.empty() || (shape.size() == 1 && shape[0] == features);
  if (!has_shape || !is_vector(weight, features) || !is_vector(bias, features) ||
      (residual && !can_add(x, *residual)) || ((keeps_sum || !is_centred) && has_channels_last(x))) {
    return {};
  }
  // A table of positions broadcasts over a batch. Declining that would give a sample other bits than it has
  // alone.
  const bool is_broadcast = residual && !residual->sizes().equals(x.sizes());
  Array rows(x);
  if (is_broadcast) {
    const MaybeQuantized addend{Array(*residual), {}};
    rows = elementwise_op({rows, {}}, nullptr, &addend, {}, {}).array;
    residual.reset();
  }
  rows = rows.contiguous();
  const Array y = Array::empty(rows.sizes(), kFloat32);
  MaybeTensor sum;
  if (keeps_sum) {
    sum = (is_broadcast ? rows : Array::empty(rows.sizes(), kFloat32)).tensor();
  }
  NormParams first{};
  first.x = rows.data<float>();
  first.residual = floats_of(residual);
  first.weight = floats_of(weight);
  first.bias = floats_of(bias);
  first.sum = sum ? static_cast<float*>(sum->mutable_data_ptr()) : nullptr;
  first.output = y.data<float>();
  first.features = features;
  first.eps = static_cast<float>(eps);
  first.is_centred = is_centred;
  if (!normalize_rows(first, rows.count() / features)) {
    return {};
  }
  return {y.tensor(), std::move(sum)};
}

const ExportedOp kOps[] = {
    {"normalize(Tensor x, Tensor? residual, int[] shape, Tensor? weight, Tensor? bias, float eps, bool "
     "is_centred, "
     "bool keeps_sum) -> (Tensor?, Tensor?)",
     overloads_with_fallback<&normalize, &normalize_by_torch>(), kAnyDevice},
};

}  // namespace

}  // namespace turbo
