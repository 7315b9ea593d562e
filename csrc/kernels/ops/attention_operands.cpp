#include "ops/attention_operands.h"

namespace turbo {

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

bool read_settings(AttentionLayer& layer, const MaybeTensor& mask, bool is_causal,
                   std::optional<double> scale, bool enable_gqa, int64_t repeats) {
  if (mask && (is_causal || mask->dim() < 2)) {
    return false;
  }
  layer.is_causal = is_causal;
  layer.scale =
      static_cast<float>(scale.value_or(1 / std::sqrt(static_cast<double>(layer.queries.sizes[kFeature]))));
  layer.zero_masked_rows = true;
  layer.repeats = repeats;
  layer.is_grouped = enable_gqa;
  return read_mask(layer.biases[0], mask, kFloat32) || read_mask(layer.bool_mask, mask, ScalarType::Bool);
}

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

}  // namespace turbo
