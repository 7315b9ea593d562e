#include "ops/fallbacks.h"

#include "ops/elementwise.h"

namespace turbo {

namespace {

using torch::stable::matmul;
using torch::stable::reshape;
using torch::stable::transpose;

// The stable ABI cannot pass the Scalar that aten::add takes, so this uses the library's own sum.
Tensor plus(const Tensor& x, const MaybeTensor& other) {
  if (!other) {
    return x;
  }
  const MaybeQuantized addend{Array(*other, kFloat32, "an addend"), {}};
  return elementwise_op({Array(x, kFloat32, "x"), {}}, nullptr, &addend, {}, {}).array.tensor();
}

Tensor number(double value) {
  const Array scalar = Array::empty({}, kFloat32);
  *scalar.data<float>() = static_cast<float>(value);
  return scalar.tensor();
}

// `viewed_heads` in float_operands.h describes a view.
Tensor heads(Tensor x, const Sizes& view, int64_t repeats = 1) {
  if (!is_identity(view)) {
    require(view.size() == 7, "a view has seven entries, but this one is ", view, ".");
    x = view[2] == -1 ? x : call_op("aten::narrow", "", x, view[0], view[1], view[2]);
    x = transpose(reshape(x, Sizes(view.begin() + 3, view.end())), 1, 2);
  }
  if (repeats == 1) {
    return x;
  }
  return call_op("aten::repeat_interleave", "self_int", x, repeats, std::optional<int64_t>(1), std::nullopt);
}

Tensor merge_heads(const Tensor& y, const std::optional<Sizes>& shape) {
  if (!shape) {
    return y;
  }
  return shape->empty() ? transpose(y, 1, 2) : reshape(transpose(y, 1, 2), *shape);
}

}  // namespace

Tensor attention_by_torch(const Tensor& query, const Sizes& query_view, const Tensor& key,
                          const Sizes& key_view, const Tensor& value, const Sizes& value_view,
                          const MaybeTensor& mask, bool is_causal, std::optional<double> scale,
                          bool enable_gqa, int64_t repeats, const std::optional<Sizes>& shape) {
  const Tensor y = call_op("aten::scaled_dot_product_attention", "", heads(query, query_view),
                           heads(key, key_view, repeats), heads(value, value_view, repeats), mask, 0.0,
                           is_causal, scale, enable_gqa);
  return merge_heads(y, shape);
}

Tensor eager_attention_by_torch(const Tensor& query, const Sizes& query_view, const Tensor& key,
                                const Sizes& key_view, const Tensor& value, const Sizes& value_view,
                                double scale, const MaybeTensor& bias, const MaybeTensor& second_bias,
                                const MaybeTensor& hidden, double fill, bool is_key_transposed,
                                int64_t repeats, const std::optional<Sizes>& shape) {
  const Tensor keys = heads(key, key_view, repeats);
  Tensor scores = matmul(heads(query, query_view), is_key_transposed ? keys : transpose(keys, -1, -2));
  scores = plus(plus(call_op("aten::mul", "Tensor", scores, number(scale)), bias), second_bias);
  if (hidden) {
    scores = call_op("aten::where", "self", *hidden, number(fill), scores);
  }
  const Tensor weights = call_op("aten::softmax", "int", scores, int64_t{-1}, std::nullopt);
  return merge_heads(matmul(weights, heads(value, value_view, repeats)), shape);
}

std::tuple<Tensor, MaybeTensor> normalize_by_torch(const Tensor& x, const MaybeTensor& residual,
                                                   const Sizes& shape, const MaybeTensor& weight,
                                                   const MaybeTensor& bias, double eps, bool is_centred,
                                                   bool keeps_sum) {
  require(x.dim() > 0 && (residual || !keeps_sum), "a norm needs an axis, and a residual to keep the sum.");
  const Tensor sum = plus(x, residual);
  const Sizes axes = shape.empty() ? Sizes{sum.size(sum.dim() - 1)} : shape;
  Tensor y = is_centred ? call_op("aten::layer_norm", "", sum, axes, weight, bias, eps, false)
                        : plus(call_op("aten::rms_norm", "", sum, axes, weight, std::optional(eps)), bias);
  return {std::move(y), keeps_sum ? MaybeTensor(Array(sum).contiguous().tensor()) : std::nullopt};
}

}  // namespace turbo
