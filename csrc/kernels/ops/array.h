// Array wraps a tensor, caches its dtype, sizes and strides, and converts it to the layouts that layers/
// needs.
#pragma once

#include "layers/elementwise.h"
#include "ops/torch.h"

namespace turbo {

constexpr ScalarType kUInt8 = ScalarType::Byte;
constexpr ScalarType kFloat32 = ScalarType::Float;

class Array {
 public:
  explicit Array(const Tensor& tensor);
  // Throws if the tensor has another dtype. The message names the argument.
  Array(const Tensor& tensor, ScalarType dtype, const char* name);

  // These reuse the memory of earlier results. The strides must leave no gaps.
  static Array empty(const Sizes& sizes, ScalarType dtype, const Sizes& strides);
  static Array empty(const Sizes& sizes, ScalarType dtype);
  // This is for weights, which live long and are not made again.
  static Array unpooled(const Sizes& sizes, ScalarType dtype, const Sizes& strides);

  const Tensor& tensor() const { return tensor_; }
  ScalarType dtype() const { return dtype_; }
  const Sizes& sizes() const { return sizes_; }
  const Sizes& strides() const { return strides_; }
  int64_t rank() const { return static_cast<int64_t>(sizes_.size()); }
  int64_t count() const { return element_count(sizes_); }

  template <class Element = void>
  Element* data() const {
    return static_cast<Element*>(data_);
  }

  // These return this array if it already has the layout, and a copy otherwise.
  Array with_strides(const Sizes& strides) const;
  Array contiguous() const;
  // Returns a view of part of one axis. The view's `tensor()` is still the whole tensor.
  Array narrowed(int64_t axis, int64_t first, int64_t size) const;

  // Throws if the array has other sizes. The message names the argument.
  const Array& require_sizes(const Sizes& sizes, const char* name) const;

 private:
  Tensor tensor_;
  ScalarType dtype_;
  Sizes sizes_;
  Sizes strides_;
  void* data_;
};

Sizes contiguous_strides(const Sizes& sizes);

}  // namespace turbo
