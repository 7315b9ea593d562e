// Tensors of up to four axes, (batch, head, position, feature), with any strides.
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

  // Stretches each axis of size 1, or gives false if the tensor would not broadcast to `other` like that.
  bool broadcast_to(const HeadLayout& other);
  void swap_last_axes();
};

template <class Element>
struct Heads : HeadLayout {
  Element* data = nullptr;

  [[nodiscard]] Element* row(int64_t batch, int64_t head, int64_t position) const {
    return data + batch * strides[kBatch] + head * strides[kHead] + position * strides[kPosition];
  }
};

// A layout without gaps. With `heads_inside`, the heads of one position are neighbours.
HeadLayout dense_layout(int rank, const HeadSizes& sizes, bool heads_inside);

// Replaces the one size of -1, if any, so that there are `elements` in all. Gives false if none would do.
bool settle_sizes(int64_t* sizes, int64_t rank, int64_t elements);

// The layout of `matrix.narrow(-1, start, width).reshape(shape).transpose(1, 2)`, if that is a view of the
// dense matrix. A width of -1 takes all columns.
std::optional<HeadLayout> heads_of_columns(int64_t rows, int64_t columns, int64_t start, int64_t width,
                                           HeadSizes shape);

}  // namespace turbo
