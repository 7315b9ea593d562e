// Reads the arguments of the ops that attend. A function gives false or nothing for those that have no
// kernel.
#pragma once

#include "layers/attention.h"
#include "ops/float_operands.h"

#define JITQUANT_HEADS_SCHEMA \
  "(Tensor query, int[] query_view, Tensor key, int[] key_view, Tensor value, int[] value_view, "

namespace turbo {

bool read(HeadTensor<const float>& heads, Tensor& x, const Sizes& view);
bool read(CacheTensor& heads, Tensor& x, const Sizes& view);

template <class Element>
bool read_mask(HeadTensor<const Element>& heads, const MaybeTensor& mask, ScalarType type) {
  if (!mask) {
    return true;
  }
  heads = heads_of<Element>(*mask, type).value_or(heads);
  return heads.data != nullptr;
}

// Reads the arguments of torch's `scaled_dot_product_attention` into a layer that has its queries.
bool read_settings(AttentionLayer& layer, const MaybeTensor& mask, bool is_causal,
                   std::optional<double> scale, bool enable_gqa, int64_t repeats);

// If there is a shape, the output is transposed on axes 1 and 2 and made contiguous. It is then reshaped,
// unless the shape is empty.
MaybeTensor run_attention(AttentionLayer& layer, bool heads_inside, std::optional<Sizes>& shape);

// The operands of RoPE, broadcast to each other.
struct Rope {
  HeadTensor<const float> x;
  HeadTensor<const float> cosines;
  HeadTensor<const float> sines;

  static std::optional<Rope> of(const HeadTensor<const float>& x, Tensor& cos, Tensor& sin, int64_t axis,
                                std::optional<int64_t> half) {
    Rope rope{x, {}, {}};
    const int64_t features = x.sizes[kFeature];
    const bool cuts_in_half = (axis == -1 || axis == x.rank - 1) && features % 2 == 0 &&
                              half.value_or(features / 2) == features / 2;
    const auto fits = [&](HeadTensor<const float>& factors, Tensor& given) {
      return read(factors, given, {}) && factors.broadcast_to(x) && factors.has_dense_rows();
    };
    const bool is_valid = cuts_in_half && x.elements() > 0 && x.has_dense_rows() && fits(rope.cosines, cos) &&
                          fits(rope.sines, sin);
    return is_valid ? std::optional(rope) : std::nullopt;
  }

  HeadLayout layout() const { return dense_layout(x.rank, x.sizes, x.has_heads_inside()); }

  HeadTensor<const float> write(float* y) const {
    apply_rope(x, cosines, sines, {layout(), y});
    return {layout(), y};
  }
};

}  // namespace turbo
