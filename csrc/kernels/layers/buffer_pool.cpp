#include "layers/buffer_pool.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <new>

#include "layers/require.h"

namespace turbo {

namespace {

constexpr int64_t kMegabyte = 1 << 20;
constexpr int64_t kDefaultIdleMegabytes = 128;
constexpr int64_t kMaxIdleScratchBytes = 8 * kMegabyte;
// This keeps the search for a buffer short.
constexpr size_t kMaxIdleBuffers = 256;
constexpr std::align_val_t kAlignment{kCacheLine};

// Rounds a size up to one of four in each power of two, so that calls of similar sizes share buffers.
int64_t size_class(int64_t bytes) {
  int64_t step = 4096;
  while (bytes > 8 * step) {
    step *= 2;
  }
  return round_up(std::max<int64_t>(bytes, 1), step);
}

int64_t read_idle_megabytes() {
  const char* text = std::getenv("JITQUANT_MAX_IDLE_MB");
  if (text == nullptr || *text == '\0') {
    return kDefaultIdleMegabytes;
  }
  const char* end = text + std::strlen(text);
  int megabytes = -1;
  const bool is_number = std::from_chars(text, end, megabytes).ptr == end;
  require(is_number && megabytes >= 0, "JITQUANT_MAX_IDLE_MB must be a whole number of megabytes, not '",
          text, "'.");
  return megabytes;
}

}  // namespace

BufferPool::BufferPool(int64_t max_idle_bytes) : max_idle_bytes_(max_idle_bytes) {
  idle_.reserve(kMaxIdleBuffers);
}

BufferPool::~BufferPool() {
  for (const Allocation& buffer : idle_) {
    operator delete(buffer.data, kAlignment);
  }
}

bool BufferPool::keeps(int64_t bytes) const {
  return bytes <= max_idle_bytes_ && size_class(bytes) <= max_idle_bytes_;
}

Allocation BufferPool::take(int64_t bytes) {
  if (keeps(bytes)) {
    bytes = size_class(bytes);
    const auto fits = [=](const Allocation& buffer) { return buffer.bytes == bytes; };
    if (const auto last = std::find_if(idle_.rbegin(), idle_.rend(), fits); last != idle_.rend()) {
      const Allocation buffer = *last;
      idle_.erase(std::next(last).base());
      idle_bytes_ -= bytes;
      return buffer;
    }
  }
  return {operator new(bytes, kAlignment), bytes};
}

void BufferPool::give_back(Allocation buffer) noexcept {
  if (!keeps(buffer.bytes)) {
    return operator delete(buffer.data, kAlignment);
  }
  idle_bytes_ += buffer.bytes;
  while (idle_bytes_ > max_idle_bytes_ || idle_.size() == kMaxIdleBuffers) {
    operator delete(idle_.front().data, kAlignment);
    idle_bytes_ -= idle_.front().bytes;
    idle_.erase(idle_.begin());
  }
  idle_.push_back(buffer);
}

int64_t max_idle_bytes() {
  static const int64_t bytes = read_idle_megabytes() * kMegabyte;
  return bytes;
}

BufferPool& scratch_pool() {
  thread_local BufferPool pool(std::min(kMaxIdleScratchBytes, max_idle_bytes()));
  return pool;
}

}  // namespace turbo
