// Partitions a GEMM among threads, and into blocks of rows that stay in the cache.
#pragma once

#include "layers/isa.h"
#include "layers/packed_weights.h"

namespace turbo {

// Estimates the CPU cycles that a GEMM takes.
inline int64_t gemm_cycles(int64_t rows, const WeightShape& shape) {
  // Loading a weight from memory takes as long as using it for a few rows.
  return (rows + 4) * shape.outputs * (shape.filter_size() + 16) / 48;
}

// Returns the block size that covers `total` in the fewest blocks of at most `limit`, with sizes as equal as
// possible.
inline int64_t balanced_block_size(int64_t total, int64_t limit) {
  return divide_up(total, divide_up(total, limit));
}

// Pads a long row to an odd number of cache lines, so that rows do not map to the same cache sets.
inline int64_t padded_row_stride(int64_t bytes) {
  return bytes <= kCacheLine ? round_up(bytes, kKR) : (divide_up(bytes, kCacheLine) | 1) * kCacheLine;
}

// The rows and channels that one task computes.
struct GemmPartition {
  Range rows;
  Range channels;

  // Returns how many rows are multiplied by all the weights before the next rows start. The blocks are
  // balanced, so that the last is not tiny.
  int64_t block_rows(int64_t bytes_per_row) const {
    // AMX goes through the weights quickly and CPUs that have it have a large L2 cache, so it takes larger
    // blocks.
    const int64_t limit = kernels().has_amx ? std::clamp<int64_t>(768 * 1024 / bytes_per_row, 64, 256)
                                            : std::clamp<int64_t>(192 * 1024 / bytes_per_row, 64, 128);
    return round_up(balanced_block_size(rows.size(), limit), kernels().mr);
  }
};

// Calls `task(partition)` for nonempty partitions that cover a GEMM. Threads split the larger of M and N,
// because each must read all of the other operand. `prepares_rows` says that each partition runs im2col or
// quantizes its rows, so N is split into no more partitions than there are threads.
template <class Task>
void for_each_partition(int64_t rows, int64_t channels, const WeightShape& shape, bool prepares_rows,
                        const Task& task) {
  constexpr int64_t kMinRows = 48;
  const int64_t cycles = gemm_cycles(rows, shape);
  const int threads = threads_for(cycles);
  const int64_t n_tiles = divide_up(channels, kMaxNTile);
  const bool splits_evenly = channels % (kMaxNTile * threads) == 0 || n_tiles > 4 * threads;
  const bool splits_channels = rows < channels && (splits_evenly || rows < 8 * threads);
  int64_t max_partitions = rows / kMinRows;
  if (splits_channels) {
    max_partitions = prepares_rows ? 1 : n_tiles;
  }
  parallel_run_with_stealing(cycles, max_partitions, [&](Shard shard) {
    const GemmPartition partition{(splits_channels ? Shard{} : shard).range_of(rows, kernels().mr),
                                  (splits_channels ? shard : Shard{}).range_of(channels, kMaxNTile)};
    if (partition.rows.size() > 0 && partition.channels.size() > 0) {
      task(partition);
    }
  });
}

}  // namespace turbo
