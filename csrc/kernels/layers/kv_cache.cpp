#include "layers/kv_cache.h"

#include <cstring>
#include <new>

#include "layers/buffer_pool.h"
#include "layers/isa.h"
#include "layers/threads.h"

namespace turbo {

namespace {

constexpr uint64_t kCacheMagic = 0x4A514B56'8F3A61C5;
// A cache that is full gets this many more positions, or a quarter more.
constexpr int64_t kMinSparePositions = 64;

HeadSizes capacity_of(const CacheTensor& cache) {
  HeadSizes sizes = cache.sizes;
  sizes[kPosition] = cache.strides[kHead] / sizes[kFeature];
  return sizes;
}

bool copy_floats(const void* src, bool from_float16, void* dst, bool to_float16, int64_t count) {
  if (from_float16 == to_float16) {
    std::memcpy(dst, src, count * (to_float16 ? 2 : 4));
  } else if (from_float16) {
    kernels().from_float16(static_cast<const uint16_t*>(src), count, static_cast<float*>(dst));
  } else {
    return kernels().to_float16(static_cast<const float*>(src), count, static_cast<uint16_t*>(dst));
  }
  return true;
}

}  // namespace

bool copy_positions(const CacheTensor& x, const CacheTensor& y, int64_t first) {
  const int64_t heads = x.sizes[kHead];
  const int64_t positions = x.sizes[kPosition];
  const int64_t features = x.sizes[kFeature];
  const int64_t step = x.strides[kPosition] == features && y.strides[kPosition] == features ? positions : 1;
  std::atomic<bool> fits = true;
  parallel_run(x.elements() / 2, [&](Shard shard) {
    const Range own = shard.range_of(x.sizes[kBatch] * heads);
    for (int64_t index = own.begin; index < own.end; ++index) {
      const auto [batch, head] = std::div(index, heads);
      for (int64_t pos = 0; pos < positions; pos += step) {
        if (!copy_floats(x.row(batch, head, pos), x.is_float16, y.row(batch, head, first + pos), y.is_float16,
                         step * features)) {
          fits = false;
        }
      }
    }
  });
  return fits;
}

void reorder_sequences(const CacheTensor& cache, const int64_t* sources, int64_t count) {
  const int64_t batch = cache.sizes[kBatch];
  const int64_t first = cache.sizes[kPosition] - count;
  const int64_t bytes = count * cache.sizes[kFeature] * cache.element_bytes();
  if (bytes == 0) {
    return;
  }
  const auto moves = [&](int64_t sequence) { return sources[sequence] != sequence; };
  const Scratch<char> saved(batch * bytes);
  for (int64_t head = 0; head < cache.sizes[kHead]; ++head) {
    const auto last = [&](int64_t sequence) { return cache.row(sequence, head, first); };
    // A source that is itself overwritten is read from a copy.
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      if (moves(sources[sequence])) {
        std::memcpy(&saved[sequence * bytes], last(sources[sequence]), bytes);
      }
    }
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      if (moves(sequence)) {
        const int64_t source = sources[sequence];
        std::memcpy(last(sequence), moves(source) ? &saved[sequence * bytes] : last(source), bytes);
      }
    }
  }
}

static_assert(sizeof(CacheHeader) <= CacheHeader::kBytes);

CacheHeader::CacheHeader(const CacheTensor& cache)
    : magic_(kCacheMagic),
      element_bytes_(cache.element_bytes()),
      sizes_(capacity_of(cache)),
      end_(cache.sizes[kPosition]) {}

HeadLayout CacheHeader::layout_for(const HeadSizes& sizes) {
  HeadSizes capacity = sizes;
  capacity[kPosition] += std::max(kMinSparePositions, sizes[kPosition] / 4);
  return {4, sizes, dense_layout(4, capacity, false).strides};
}

int64_t CacheHeader::bytes_for(const CacheTensor& cache) {
  return kBytes + cache.sizes[kBatch] * cache.strides[kBatch] * cache.element_bytes();
}

void CacheHeader::create(const CacheTensor& cache) {
  char* const memory = static_cast<char*>(cache.data) - kBytes;
  // Saving a view writes all of its memory, which must hold nothing of an earlier owner.
  std::memset(memory, 0, kBytes);
  const auto* header = new (memory) CacheHeader(cache);
  const int64_t length = cache.sizes[kPosition];
  const int64_t spare_bytes =
      (header->sizes_[kPosition] - length) * cache.sizes[kFeature] * cache.element_bytes();
  for (int64_t index = 0; index < cache.sizes[kBatch] * cache.sizes[kHead]; ++index) {
    std::memset(cache.row(0, index, length), 0, spare_bytes);
  }
}

CacheHeader* CacheHeader::of(const CacheTensor& view, void* memory, int64_t bytes) {
  auto* const header = static_cast<CacheHeader*>(memory);
  if (view.rank != 4 || view.elements() == 0 || bytes != bytes_for(view) ||
      reinterpret_cast<uintptr_t>(memory) % alignof(CacheHeader) != 0 || header->magic_ != kCacheMagic ||
      header->element_bytes_ != view.element_bytes() || header->sizes_ != capacity_of(view) ||
      view.strides != dense_layout(4, header->sizes_, false).strides) {
    return nullptr;
  }
  const int64_t first = header->first_position_of(view);
  const bool starts_a_row = view.row(0, 0, -first) == static_cast<char*>(memory) + kBytes;
  return first >= 0 && starts_a_row ? header : nullptr;
}

int64_t CacheHeader::first_position_of(const CacheTensor& view) const {
  const int64_t offset = static_cast<const char*>(view.data) - reinterpret_cast<const char*>(this) - kBytes;
  return offset / (sizes_[kFeature] * element_bytes_);
}

bool CacheHeader::move_end(const CacheTensor& view, int64_t count) {
  int64_t end = first_position_of(view) + view.sizes[kPosition];
  return end + count <= sizes_[kPosition] && end_.compare_exchange_strong(end, end + count);
}

}  // namespace turbo
