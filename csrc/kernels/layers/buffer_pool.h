// Keeps freed buffers for reuse. The system's allocator gives large ones back to the kernel, and each of
// their pages then faults when it is next written.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"

namespace turbo {

// Uninitialized memory that is aligned to a cache line.
struct Allocation {
  void* data;
  int64_t bytes;
};

// A pool is for one thread at a time.
class BufferPool {
 public:
  explicit BufferPool(int64_t max_idle_bytes);
  ~BufferPool();
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;

  // Returns whether a buffer of this size would be kept for reuse.
  bool keeps(int64_t bytes) const;
  // Returns a buffer of at least this size, and at most a quarter or a page more. Of the idle ones it prefers
  // the last that was used, which may still be in the cache. Throws std::bad_alloc if there is no memory.
  Allocation take(int64_t bytes);
  // If that makes too much memory idle, the buffers that have been idle for longest are freed.
  void give_back(Allocation buffer) noexcept;

  int64_t idle_bytes() const { return idle_bytes_; }

 private:
  int64_t max_idle_bytes_;
  int64_t idle_bytes_ = 0;
  // These are in the order in which they became idle.
  std::vector<Allocation> idle_;
};

// Returns the most memory that freed results may keep, which JITQUANT_MAX_IDLE_MB sets.
int64_t max_idle_bytes();

// Returns the pool of this thread's scratch memory.
BufferPool& scratch_pool();

// Uninitialized memory that is aligned to a cache line. The thread that creates it must destroy it.
template <class Element>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(scratch_pool().take(count * int64_t{sizeof(Element)})) {}
  ~Scratch() { scratch_pool().give_back(memory_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  Element* data() const { return static_cast<Element*>(memory_.data); }
  Element& operator[](int64_t index) const { return data()[index]; }

 private:
  Allocation memory_;
};

}  // namespace turbo
