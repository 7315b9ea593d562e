// A tensor whose dtype, sizes and strides have been read, and the layouts that the layers want.
#pragma once

#include "layers/pointwise.h"
#include "ops/torch.h"

namespace turbo {

constexpr ScalarType kLevels = ScalarType::Byte;
constexpr ScalarType kFloats = ScalarType::Float;

class Array {
 public:
  explicit Array(const Tensor& tensor);
  // Refuses another dtype, by the argument's name.
  Array(const Tensor& tensor, ScalarType dtype, const char* name);

  static Array empty(const Sizes& sizes, ScalarType dtype, const Sizes& strides);
  static Array empty(const Sizes& sizes, ScalarType dtype);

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

  // This array, or a copy if its elements do not lie so already.
  Array with_strides(const Sizes& strides) const;
  Array contiguous() const;
  // A view of some of one axis. Its `tensor` is still the whole.
  Array narrowed(int64_t axis, int64_t first, int64_t size) const;

  // Refuses other sizes, by the argument's name.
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
