// Cuts the output of a 3x3 convolution into the square tiles of Winograd's algorithm.
#pragma once

#include <cstring>

#include "layers/tensor_views.h"
#include "layers/window_geometry.h"

namespace turbo {

struct WinogradTiling {
  ImageView x;
  WindowAxis vertical;
  WindowAxis horizontal;
  int64_t outputs;
  // A tile has this many output pixels along each axis.
  int64_t size;
  WindowAxis depth{};

  int64_t tiles_along(const WindowAxis& axis) const { return divide_up(axis.output, size); }
  int64_t tiles() const { return x.batch * depth.output * tiles_along(vertical) * tiles_along(horizontal); }

  WinogradTile tile_at(int64_t index) const {
    const int64_t column = index % tiles_along(horizontal) * size;
    index /= tiles_along(horizontal);
    const int64_t row = index % tiles_along(vertical) * size;
    const int64_t slice = index / tiles_along(vertical);
    return {x.data + slice / depth.output * x.image_pixels() * x.channels,
            slice % depth.output * depth.stride - depth.padding,
            row - vertical.padding,
            column - horizontal.padding,
            ((slice * vertical.output + row) * horizontal.output + column) * outputs,
            static_cast<int>(std::min(size, vertical.output - row)),
            static_cast<int>(std::min(size, horizontal.output - column))};
  }

  // Calls `visit(params)` for each block of at most `block_tiles` tiles in a range.
  template <class Visit>
  void for_each_block(Range range, int64_t block_tiles, void* workspace, const Visit& visit) const {
    const Scratch<WinogradTile> block(block_tiles);
    const Scratch<uint8_t> padding(x.channels);
    std::memset(padding.data(), x.qparams.zero_point, x.channels);
    for (int64_t first = range.begin; first < range.end; first += block_tiles) {
      const int64_t count = std::min(block_tiles, range.end - first);
      for (int64_t index = 0; index < count; ++index) {
        block[index] = tile_at(first + index);
      }
      visit(WinogradParams{block.data(), count, depth.taps, x.depth, x.height, x.width, x.channels,
                           horizontal.output, outputs, padding.data(), workspace});
    }
  }
};

}  // namespace turbo
