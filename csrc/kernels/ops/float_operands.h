// What the float ops share. Such an op declines a call that it has no kernel for, by giving None.
#pragma once

#include <algorithm>
#include <optional>

#include "layers/heads.h"
#include "ops/array.h"

namespace turbo {

// Such an op runs on any device, so that it can decline.
constexpr const char* kEveryDevice = "CompositeExplicitAutograd";

using MaybeTensor = std::optional<Tensor>;

// Whether this is a strided CPU tensor of that type, whose memory holds its elements as they are.
bool is_plain(const Tensor& x, ScalarType type = kFloats);

template <class Element>
std::optional<Heads<const Element>> heads_of(const Tensor& x, ScalarType type) {
  const auto rank = static_cast<int>(x.dim());
  if (rank > 4 || !is_plain(x, type)) {
    return std::nullopt;
  }
  Heads<const Element> heads;
  heads.rank = rank;
  std::copy_n(x.sizes().data(), rank, heads.sizes.end() - rank);
  std::copy_n(x.strides().data(), rank, heads.strides.end() - rank);
  heads.data = static_cast<const Element*>(x.const_data_ptr());
  return heads;
}

// The floats of `x`, or with a view of seven integers those of
// `x.narrow(axis, start, width).reshape(batch, positions, heads, features).transpose(1, 2)`.
// `x` may be replaced by a copy, which must then outlive the result.
std::optional<Heads<const float>> viewed_heads(Tensor& x, const Sizes& view = {});

void make_contiguous(Tensor& x);
Tensor empty_floats(const HeadLayout& layout);
Heads<float> writable(const Tensor& x, const HeadLayout& layout);

}  // namespace turbo
