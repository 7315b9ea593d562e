// The ops for attention and RoPE.
#include <cfloat>

#include "ops/attention_operands.h"
#include "ops/exported.h"
#include "ops/fallbacks.h"

namespace turbo {
namespace {

template <bool kAllowsInt16>
MaybeTensor attention(Tensor query, const Sizes& query_view, Tensor key, const Sizes& key_view, Tensor value,
                      const Sizes& value_view, const MaybeTensor& mask, bool is_causal,
                      std::optional<double> scale, bool enable_gqa, int64_t repeats,
                      std::optional<Sizes> shape) {
  AttentionLayer layer;
  layer.allows_int16 = kAllowsInt16;
  if (!read(layer.queries, query, query_view) || !read(layer.keys, key, key_view) ||
      !read(layer.values, value, value_view) ||
      !read_settings(layer, mask, is_causal, scale, enable_gqa, repeats)) {
    return std::nullopt;
  }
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
  const auto heads = viewed_heads(x, x_view);
  const auto rope = heads ? Rope::of(*heads, cos, sin, axis, half) : std::nullopt;
  if (!rope) {
    return std::nullopt;
  }
  Tensor y = empty_floats(rope->layout());
  rope->write(static_cast<float*>(y.mutable_data_ptr()));
  return y;
}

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
