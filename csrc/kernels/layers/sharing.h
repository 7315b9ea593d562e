// How a matrix product is cut up among threads, and into blocks that stay in the cache.
#pragma once

#include "layers/instruction_sets.h"
#include "layers/weights.h"

namespace turbo {

inline int64_t product_cycles(int64_t rows, const WeightShape& shape) {
  // Fetching a weight takes as long as using it for a few rows.
  return (rows + 4) * shape.outputs * (shape.filter_size() + 16) / 48;
}

// One thread's rows and channels.
struct Part {
  Range rows;
  Range channels;

  // Threads split the larger of the rows and the weights, since each of them reads all of the other.
  Part(const Share& share, int64_t all_rows, int64_t all_channels)
      : rows{0, all_rows}, channels{0, all_channels} {
    constexpr int64_t kStrip = 4 * kPanel;
    const bool splits_evenly =
        all_channels % (kStrip * share.count) == 0 || all_channels > 4 * kStrip * share.count;
    if (all_rows < all_channels && (splits_evenly || all_rows < share.count * 8)) {
      channels = share.of(all_channels, kStrip);
    } else {
      rows = share.of(all_rows);
    }
  }

  bool is_empty() const { return rows.size() == 0 || channels.size() == 0; }

  // How many rows meet all the weights before the next do. Blocks are of one size, so none is tiny.
  int64_t block_rows(int64_t bytes_per_row) const {
    constexpr int64_t kCachedBytes = 192 * 1024;
    const int64_t most = std::clamp<int64_t>(kCachedBytes / bytes_per_row, 64, 128);
    return round_up(divide_up(rows.size(), divide_up(rows.size(), most)), kernels().tile_rows);
  }
};

}  // namespace turbo
