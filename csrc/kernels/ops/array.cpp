#include "ops/array.h"

#include "ops/result_memory.h"

namespace turbo {

namespace {

Sizes to_sizes(torch::headeronly::IntHeaderOnlyArrayRef values) { return {values.begin(), values.end()}; }

const Tensor& defined(const Tensor& tensor) {
  require(tensor.defined(), "a tensor is undefined.");
  return tensor;
}

}  // namespace

Array::Array(const Tensor& tensor)
    : tensor_(defined(tensor)),
      dtype_(tensor.scalar_type()),
      sizes_(to_sizes(tensor.sizes())),
      strides_(to_sizes(tensor.strides())),
      // Asking for mutable data would copy a copy-on-write tensor. The ops write only to arrays that they
      // create.
      data_(const_cast<void*>(tensor.const_data_ptr())) {}

Array::Array(const Tensor& tensor, ScalarType dtype, const char* name) : Array(tensor) {
  if (dtype_ != dtype) {
    throw_invalid_argument(name, " must have the dtype ", toString(dtype), ", but has ", toString(dtype_),
                           ".");
  }
}

Array Array::empty(const Sizes& sizes, ScalarType dtype, const Sizes& strides) {
  const std::optional<Tensor> pooled = pooled_tensor(sizes, strides, dtype);
  return pooled ? Array(*pooled) : unpooled(sizes, dtype, strides);
}

Array Array::unpooled(const Sizes& sizes, ScalarType dtype, const Sizes& strides) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  AtenTensorHandle handle = nullptr;
  const auto rank = static_cast<int64_t>(sizes.size());
  const AOTITorchError error = aoti_torch_empty_strided(
      rank, sizes.data(), strides.data(), to<int32_t>(from(dtype)), aoti_torch_device_type_cpu(), 0, &handle);
  require(error == AOTI_TORCH_SUCCESS, "there is no memory for a tensor of sizes ", sizes, ".");
  return Array(Tensor(handle));
}

Array Array::empty(const Sizes& sizes, ScalarType dtype) {
  return empty(sizes, dtype, contiguous_strides(sizes));
}

Array Array::with_strides(const Sizes& strides) const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (sizes_[axis] > 1 && strides_[axis] != strides[axis]) {
      Array copy = empty(sizes_, dtype_, strides);
      copy_elements(sizes_, static_cast<int64_t>(tensor_.element_size()), data_, strides_, copy.data_,
                    strides);
      return copy;
    }
  }
  return *this;
}

Array Array::contiguous() const { return with_strides(contiguous_strides(sizes_)); }

Array Array::narrowed(int64_t axis, int64_t first, int64_t size) const {
  Array view = *this;
  view.sizes_[axis] = size;
  if (view.count() > 0) {
    view.data_ = data<char>() + first * strides_[axis] * tensor_.element_size();
  }
  return view;
}

const Array& Array::require_sizes(const Sizes& sizes, const char* name) const {
  require(sizes_ == sizes, name, " must have the sizes ", sizes, ", but has ", sizes_, ".");
  return *this;
}

Sizes contiguous_strides(const Sizes& sizes) { return dense_strides(sizes, Sizes(sizes.size())); }

}  // namespace turbo
