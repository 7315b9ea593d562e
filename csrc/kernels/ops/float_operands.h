// Helpers for the float ops. A float op returns None for a call that it has no kernel for, and the model then
// runs torch's ops instead. It is registered with kAnyDevice, so that it can do so on any device.
#pragma once

#include <algorithm>
#include <optional>

#include "layers/head_layout.h"
#include "ops/array.h"

namespace turbo {

using MaybeTensor = std::optional<Tensor>;

// Returns whether `x` is a strided CPU tensor of that dtype.
bool is_strided_cpu(const Tensor& x, ScalarType type = kFloat32);

template <class Element>
std::optional<HeadTensor<const Element>> heads_of(const Tensor& x, ScalarType type) {
  const auto rank = static_cast<int>(x.dim());
  if (rank > 4 || !is_strided_cpu(x, type)) {
    return std::nullopt;
  }
  HeadTensor<const Element> heads;
  heads.rank = rank;
  std::copy_n(x.sizes().data(), rank, heads.sizes.end() - rank);
  std::copy_n(x.strides().data(), rank, heads.strides.end() - rank);
  heads.data = static_cast<const Element*>(x.const_data_ptr());
  return heads;
}

// Returns whether a view leaves its tensor as it is. An exported program has [-1] in place of an empty list.
inline bool is_identity(const Sizes& view) { return view.empty() || (view.size() == 1 && view[0] == -1); }

// Returns `x` as an attention operand. A `view` of seven integers selects
// `x.narrow(axis, start, width).reshape(batch, positions, heads, features).transpose(1, 2)`.
// `x` may be replaced by a contiguous copy, so it must outlive the result.
std::optional<HeadTensor<const float>> viewed_heads(Tensor& x, const Sizes& view = {});

// The same for keys or values. They may also be float16, if they have contiguous rows and no view.
std::optional<CacheTensor> viewed_cache(Tensor& x, const Sizes& view = {});

void make_contiguous(Tensor& x);
Tensor empty_floats(const HeadLayout& layout);
HeadTensor<float> writable(const Tensor& x, const HeadLayout& layout);

}  // namespace turbo
