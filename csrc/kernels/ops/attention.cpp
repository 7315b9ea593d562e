// The ops for attention and RoPE.
#include "layers/attention.h"

#include <cfloat>

#include "ops/exported.h"
#include "ops/fallbacks.h"
#include "ops/float_operands.h"

namespace turbo {
namespace {

bool read(HeadTensor<const float>& heads, Tensor& x, const Sizes& view) {
  const auto viewed = viewed_heads(x, view);
  heads = viewed.value_or(heads);
  return viewed.has_value();
}

bool read(CacheTensor& heads, Tensor& x, const Sizes& view) {
  const auto viewed = viewed_cache(x, view);
  heads = viewed.value_or(heads);
  return viewed.has_value();
}

template <class Element>
bool read_mask(HeadTensor<const Element>& heads, const MaybeTensor& mask, ScalarType type) {
  if (!mask) {
    return true;
  }
  heads = heads_of<Element>(*mask, type).value_or(heads);
  return heads.data != nullptr;
}

// If there is a shape, the output is transposed on axes 1 and 2 and made contiguous. It is then reshaped,
// unless the shape is empty.
MaybeTensor run_attention(AttentionLayer& layer, bool heads_inside, std::optional<Sizes>& shape) {
  const auto sizes = layer.broadcast_operands();
  if (!sizes || (shape && layer.queries.rank != 4)) {
    return std::nullopt;
  }
  const HeadLayout layout = dense_layout(layer.queries.rank, *sizes, heads_inside || shape);
  if (shape && shape->empty()) {
    *shape = {layout.sizes[kBatch], layout.sizes[kPosition], layout.sizes[kHead], layout.sizes[kFeature]};
  }
  if (shape && !infer_size(shape->data(), static_cast<int64_t>(shape->size()), layout.elements())) {
    return std::nullopt;
  }
  Tensor y = shape ? Array::empty(*shape, kFloat32).tensor() : empty_floats(layout);
  return layer.run(writable(y, layout)) ? MaybeTensor(std::move(y)) : std::nullopt;
}

template <bool kAllowsInt16>
MaybeTensor attention(Tensor query, const Sizes& query_view, Tensor key, const Sizes& key_view, Tensor value,
                      const Sizes& value_view, const MaybeTensor& mask, bool is_causal,
                      std::optional<double> scale, bool enable_gqa, int64_t repeats,
                      std::optional<Sizes> shape) {
  AttentionLayer layer;
  layer.allows_int16 = kAllowsInt16;
  if (!read(layer.queries, query, query_view) || !read(layer.keys, key, key_view) ||
      !read(layer.values, value, value_view) || (mask && (is_causal || mask->dim() < 2))) {
    return std::nullopt;
  }
  if (!read_mask(layer.biases[0], mask, kFloat32) && !read_mask(layer.bool_mask, mask, ScalarType::Bool)) {
    return std::nullopt;
  }
  layer.is_causal = is_causal;
  layer.scale =
      static_cast<float>(scale.value_or(1 / std::sqrt(static_cast<double>(layer.queries.sizes[kFeature]))));
  layer.zero_masked_rows = true;
  layer.repeats = repeats;
  layer.is_grouped = enable_gqa;
  return run_attention(layer, layer.queries.has_heads_inside(), shape);
}

// An exported program has the largest double in place of infinity.
bool overflows(double fill) { return std::fabs(fill) > FLT_MAX && std::fabs(fill) < DBL_MAX; }

template <bool kAllowsInt16>
MaybeTensor eager_attention(Tensor query, const Sizes& query_view, Tensor key, const Sizes& key_view,
                            Tensor value, const Sizes& value_view, double scale, const MaybeTensor& bias,
                            const MaybeTensor& second_bias, const MaybeTensor& hidden, double fill,
                            bool is_key_transposed, int64_t repeats, std::optional<Sizes> shape) {
  AttentionLayer layer;
  layer.allows_int16 = kAllowsInt16;
  if (!read(layer.queries, query, query_view) || !read(layer.keys, key, key_view) ||
      !read(layer.values, value, value_view) || !read_mask(layer.biases[0], bias, kFloat32) ||
      !read_mask(layer.biases[1], second_bias, kFloat32) ||
      !read_mask(layer.bool_mask, hidden, ScalarType::Bool) || overflows(fill)) {
    return std::nullopt;
  }
  if (is_key_transposed && layer.keys.is_float16) {
    return std::nullopt;
  }
  if (is_key_transposed) {
    layer.keys.swap_last_axes();
  }
  layer.masked_value = true;
  layer.fill = hidden ? static_cast<float>(fill) : -INFINITY;
  layer.scale = static_cast<float>(scale);
  layer.repeats = repeats;
  return run_attention(layer, false, shape);
}

MaybeTensor rotary(Tensor x, const Sizes& x_view, Tensor cos, Tensor sin, int64_t axis,
                   std::optional<int64_t> half) {
  HeadTensor<const float> heads;
  HeadTensor<const float> cosines;
  HeadTensor<const float> sines;
  if (!read(heads, x, x_view) || !read(cosines, cos, {}) || !read(sines, sin, {})) {
    return std::nullopt;
  }
  const int64_t features = heads.sizes[kFeature];
  const bool cuts_in_half = (axis == -1 || axis == heads.rank - 1) && features % 2 == 0 &&
                            half.value_or(features / 2) == features / 2;
  if (!cuts_in_half || heads.elements() == 0 || !cosines.broadcast_to(heads) || !sines.broadcast_to(heads) ||
      !heads.has_dense_rows() || !cosines.has_dense_rows() || !sines.has_dense_rows()) {
    return std::nullopt;
  }
  const HeadLayout layout = dense_layout(heads.rank, heads.sizes, heads.has_heads_inside());
  Tensor y = empty_floats(layout);
  apply_rope(heads, cosines, sines, writable(y, layout));
  return y;
}

#define JITQUANT_HEADS_SCHEMA \
  "(Tensor query, int[] query_view, Tensor key, int[] key_view, Tensor value, int[] value_view, "
#define JITQUANT_ATTENTION_SCHEMA                                                \
  JITQUANT_HEADS_SCHEMA                                                          \
  "Tensor? mask, bool is_causal, float? scale, bool enable_gqa, int repeats=1, " \
  "int[]? shape=None) -> Tensor?"
#define JITQUANT_EAGER_SCHEMA                                                    \
  JITQUANT_HEADS_SCHEMA                                                          \
  "float scale, Tensor? bias, Tensor? second_bias, Tensor? hidden, float fill, " \
  "bool is_key_transposed=True, int repeats=1, int[]? shape=None) -> Tensor?"

const ExportedOp kOps[] = {
    {"attention" JITQUANT_ATTENTION_SCHEMA, overloads_with_fallback<&attention<false>, &attention_by_torch>(),
     kAnyDevice},
    {"attention_int16" JITQUANT_ATTENTION_SCHEMA,
     overloads_with_fallback<&attention<true>, &attention_by_torch>(), kAnyDevice},
    {"eager_attention" JITQUANT_EAGER_SCHEMA,
     overloads_with_fallback<&eager_attention<false>, &eager_attention_by_torch>(), kAnyDevice},
    {"eager_attention_int16" JITQUANT_EAGER_SCHEMA,
     overloads_with_fallback<&eager_attention<true>, &eager_attention_by_torch>(), kAnyDevice},
};

// An exported program uses torch's ops for this, which give the same bits.
const Op kUnexportedOps[] = {
    {"rotary(Tensor x, int[] x_view, Tensor cos, Tensor sin, int axis, int? half) -> Tensor?",
     TORCH_BOX(&rotary), kAnyDevice},
};

}  // namespace

}  // namespace turbo
