// How a matrix product is cut up among threads, and into blocks that stay in the cache.
#pragma once

#include "layers/instruction_sets.h"
#include "layers/weights.h"

namespace turbo {

inline int64_t product_cycles(int64_t rows, const WeightShape& shape) {
  // Fetching a weight takes as long as using it for a few rows.
  return (rows + 4) * shape.outputs * (shape.filter_size() + 16) / 48;
}

// The size of the fewest parts of at most `most` that cover `total`, as nearly equal as can be.
inline int64_t even_part(int64_t total, int64_t most) { return divide_up(total, divide_up(total, most)); }

// One thread's rows and channels.
struct Part {
  Range rows;
  Range channels;

  // How many rows meet all the weights before the next do. Blocks are of one size, so none is tiny.
  int64_t block_rows(int64_t bytes_per_row) const {
    // A matrix unit is soon done with the weights, and comes with a large cache.
    const int64_t most = kernels().has_matrix_unit ? std::clamp<int64_t>(768 * 1024 / bytes_per_row, 64, 256)
                                                   : std::clamp<int64_t>(192 * 1024 / bytes_per_row, 64, 128);
    return round_up(even_part(rows.size(), most), kernels().tile_rows);
  }
};

// Calls `task(part)` for parts that cover a product and are not empty. Threads split the larger of the rows
// and the weights, since each reads all of the other. If it `prepares_rows`, each part repeats that work.
template <class Task>
void for_each_part(int64_t rows, int64_t channels, const WeightShape& shape, bool prepares_rows,
                   const Task& task) {
  constexpr int64_t kLeastRows = 48;
  const int64_t cycles = product_cycles(rows, shape);
  const int threads = threads_for(cycles);
  const int64_t strips = divide_up(channels, kWideStrip);
  const bool splits_evenly = channels % (kWideStrip * threads) == 0 || strips > 4 * threads;
  const bool splits_channels = rows < channels && (splits_evenly || rows < 8 * threads);
  int64_t most_parts = rows / kLeastRows;
  if (splits_channels) {
    most_parts = prepares_rows ? 1 : strips;
  }
  in_pieces(cycles, most_parts, [&](Share share) {
    const Part part{(splits_channels ? Share{} : share).of(rows, kernels().tile_rows),
                    (splits_channels ? share : Share{}).of(channels, kWideStrip)};
    if (part.rows.size() > 0 && part.channels.size() > 0) {
      task(part);
    }
  });
}

}  // namespace turbo
