// Attention operands: tensors with up to four axes, (batch, head, position, feature), and any strides.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace turbo {

enum HeadAxis : uint8_t { kBatch, kHead, kPosition, kFeature };
using HeadSizes = std::array<int64_t, 4>;

// A tensor of lower rank has leading axes of size 1.
struct HeadLayout {
  int rank = 4;
  HeadSizes sizes = {1, 1, 1, 1};
  HeadSizes strides = {};

  [[nodiscard]] int64_t elements() const {
    return sizes[kBatch] * sizes[kHead] * sizes[kPosition] * sizes[kFeature];
  }
  [[nodiscard]] bool has_dense_rows() const { return strides[kFeature] == 1 || sizes[kFeature] == 1; }
  [[nodiscard]] bool has_heads_inside() const { return rank > 2 && strides[kHead] < strides[kPosition]; }

  // Expands each axis of size 1 to the size in `other`. Returns false if the tensor does not broadcast to
  // `other`.
  bool broadcast_to(const HeadLayout& other);
  void swap_last_axes();
};

template <class Element>
struct HeadTensor : HeadLayout {
  Element* data = nullptr;

  [[nodiscard]] Element* row(int64_t batch, int64_t head, int64_t position) const {
    return data + batch * strides[kBatch] + head * strides[kHead] + position * strides[kPosition];
  }
};

// Keys or values, as floats or as the bits of float16.
struct CacheTensor : HeadLayout {
  void* data = nullptr;
  bool is_float16 = false;

  CacheTensor() = default;
  CacheTensor(const HeadLayout& layout, void* elements, bool holds_float16)
      : HeadLayout(layout), data(elements), is_float16(holds_float16) {}
  // NOLINTNEXTLINE(misc-explicit-constructor): floats are one of the two forms.
  CacheTensor(const HeadTensor<const float>& x) : CacheTensor(x, const_cast<float*>(x.data), false) {}

  [[nodiscard]] int64_t element_bytes() const { return is_float16 ? 2 : 4; }
  [[nodiscard]] void* row(int64_t batch, int64_t head, int64_t position) const {
    return static_cast<char*>(data) + element_bytes() * (batch * strides[kBatch] + head * strides[kHead] +
                                                         position * strides[kPosition]);
  }
  [[nodiscard]] CacheTensor sequence(int64_t batch) const {
    return {
        {rank, {1, sizes[kHead], sizes[kPosition], sizes[kFeature]}, strides}, row(batch, 0, 0), is_float16};
  }
  [[nodiscard]] HeadTensor<const float> floats() const { return {*this, static_cast<const float*>(data)}; }
};

// Returns a layout without gaps. Its order in memory is (batch, position, head, feature) if `heads_inside` is
// true, and (batch, head, position, feature) otherwise.
HeadLayout dense_layout(int rank, const HeadSizes& sizes, bool heads_inside);

// Infers a size of -1 as `reshape` does, so that the sizes multiply to `elements`. Returns false if that is
// impossible.
bool infer_size(int64_t* sizes, int64_t rank, int64_t elements);

// Returns the layout of `matrix.narrow(-1, start, width).reshape(shape).transpose(1, 2)`, if that is a view
// of the contiguous matrix. A width of -1 takes all columns.
std::optional<HeadLayout> heads_of_columns(int64_t rows, int64_t columns, int64_t start, int64_t width,
                                           HeadSizes shape);

}  // namespace turbo
