#include "layers/head_layout.h"

#include <utility>

namespace turbo {

bool HeadLayout::broadcast_to(const HeadLayout& other) {
  for (int axis = 0; axis < 4; ++axis) {
    if (sizes[axis] == 1) {
      sizes[axis] = other.sizes[axis];
      strides[axis] = sizes[axis] == 1 ? strides[axis] : 0;
    }
  }
  return rank <= other.rank && sizes == other.sizes;
}

void HeadLayout::swap_last_axes() {
  std::swap(sizes[kPosition], sizes[kFeature]);
  std::swap(strides[kPosition], strides[kFeature]);
}

HeadLayout dense_layout(int rank, const HeadSizes& sizes, bool heads_inside) {
  const auto [batch, heads, positions, features] = sizes;
  const int64_t head_stride = heads_inside ? features : positions * features;
  const int64_t position_stride = heads_inside ? heads * features : features;
  return {rank, sizes, {heads * positions * features, head_stride, position_stride, 1}};
}

bool infer_size(int64_t* sizes, int64_t rank, int64_t elements) {
  int64_t* inferred = nullptr;
  for (int64_t* size = sizes; size != sizes + rank; ++size) {
    if (*size == -1 && inferred == nullptr) {
      inferred = size;
    } else if (*size < 1 || elements % *size != 0) {
      return false;
    } else {
      elements /= *size;
    }
  }
  if (inferred != nullptr) {
    *inferred = elements;
  }
  return inferred != nullptr || elements == 1;
}

std::optional<HeadLayout> heads_of_columns(int64_t rows, int64_t columns, int64_t start, int64_t width,
                                           HeadSizes shape) {
  width = width == -1 ? columns : width;
  if (start < 0 || width < 1 || start > columns - width || !infer_size(shape.data(), 4, rows * width)) {
    return std::nullopt;
  }
  const auto [batch, positions, heads, features] = shape;
  if (width < columns && heads * features != width) {
    return std::nullopt;
  }
  const int64_t row_stride = width < columns ? columns : heads * features;
  return HeadLayout{
      4, {batch, heads, positions, features}, {positions * row_stride, features, row_stride, 1}};
}

}  // namespace turbo
