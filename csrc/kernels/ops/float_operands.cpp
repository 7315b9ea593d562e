#include "ops/float_operands.h"

namespace turbo {

bool is_strided_cpu(const Tensor& x, ScalarType type) {
  int32_t layout = 0;
  return x.defined() && aoti_torch_get_layout(x.get(), &layout) == AOTI_TORCH_SUCCESS &&
         layout == aoti_torch_layout_strided() && x.is_cpu() && x.scalar_type() == type;
}

std::optional<HeadTensor<const float>> viewed_heads(Tensor& x, const Sizes& view) {
  if (is_identity(view)) {
    return heads_of<float>(x, kFloat32);
  }
  if (view.size() != 7 || !is_strided_cpu(x) || x.numel() == 0 || x.dim() == 0) {
    return std::nullopt;
  }
  const int64_t axis = view[0];
  const int64_t start = view[1];
  const int64_t width = view[2];
  const int64_t columns = x.size(x.dim() - 1);
  const auto layout =
      heads_of_columns(x.numel() / columns, columns, start, width, {view[3], view[4], view[5], view[6]});
  if (!layout || (axis != -1 && axis != x.dim() - 1)) {
    return std::nullopt;
  }
  make_contiguous(x);
  return HeadTensor<const float>{*layout, static_cast<const float*>(x.const_data_ptr()) + start};
}

std::optional<CacheTensor> viewed_cache(Tensor& x, const Sizes& view) {
  if (const auto floats = viewed_heads(x, view)) {
    return *floats;
  }
  const auto narrow = heads_of<uint16_t>(x, ScalarType::Half);
  if (!narrow || !is_identity(view) || !narrow->has_dense_rows()) {
    return std::nullopt;
  }
  return CacheTensor{*narrow, const_cast<uint16_t*>(narrow->data), true};
}

void make_contiguous(Tensor& x) {
  if (!x.is_contiguous()) {
    x = Array(x).contiguous().tensor();
  }
}

Tensor empty_floats(const HeadLayout& layout) {
  const auto range = [&](const HeadSizes& all) { return Sizes(all.end() - layout.rank, all.end()); };
  return Array::empty(range(layout.sizes), kFloat32, range(layout.strides)).tensor();
}

HeadTensor<float> writable(const Tensor& x, const HeadLayout& layout) {
  return {layout, static_cast<float*>(x.mutable_data_ptr())};
}

}  // namespace turbo
