// A KV cache that grows in place, while every earlier view of it stays valid.
//
// Its memory is a header, and then [batch, head, capacity, feature] elements. A cache tensor is a view of
// some positions. The header says where the longest view ends, and only a view that ends there may grow.
#pragma once

#include <atomic>

#include "layers/head_layout.h"

namespace turbo {

// Copies all of `x` to the positions of `y` from `first` on. The rows of both must be contiguous. Returns
// false if a value does not fit float16.
bool copy_positions(const CacheTensor& x, const CacheTensor& y, int64_t first);

// Overwrites the last `count` positions of each sequence with those that its source had. The positions of a
// head must be contiguous.
void reorder_sequences(const CacheTensor& cache, const int64_t* sources, int64_t count);

class CacheHeader {
 public:
  static constexpr int64_t kBytes = 64;

  // Returns the layout of a new cache of these sizes, whose strides leave room for more positions.
  static HeadLayout layout_for(const HeadSizes& sizes);
  static int64_t bytes_for(const CacheTensor& cache);
  // Writes the header before the cache's data, and zeros to its spare positions.
  static void create(const CacheTensor& cache);
  // Returns the header of the memory that `view` is in, or null if that is no cache or the view has other
  // axes.
  static CacheHeader* of(const CacheTensor& view, void* memory, int64_t bytes);

  // Moves the end by `count` positions, if the view ends there and has the room. If two threads try, one
  // fails.
  bool move_end(const CacheTensor& view, int64_t count);

 private:
  explicit CacheHeader(const CacheTensor& cache);

  int64_t first_position_of(const CacheTensor& view) const;

  uint64_t magic_;
  int64_t element_bytes_;
  // The positions here are the capacity.
  HeadSizes sizes_;
  std::atomic<int64_t> end_;
};

}  // namespace turbo
