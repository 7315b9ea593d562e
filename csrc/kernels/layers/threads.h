// Runs work on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <vector>

#include "kernels.h"
#include "layers/buffer_pool.h"

namespace turbo {

// The program that links the layers defines these two. ops/threads.cpp uses torch's thread pool, and the
// tests use std::thread.
int thread_count();
void run_on_threads(int count, const std::function<void(int index)>& task);

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// One of `count` equal parts of some work.
struct Shard {
  int index = 0;
  int count = 1;

  // Returns this shard's range of `total` items. The range starts at a multiple of `unit`, and may be empty.
  Range range_of(int64_t total, int64_t unit = 1) const {
    const int64_t units = divide_up(total, unit);
    return {std::min(total, units * index / count * unit),
            std::min(total, units * (index + 1) / count * unit)};
  }
};

// While one of these lives, the layers that its thread calls use no other thread.
class SerialScope {
 public:
  SerialScope() { ++depth_; }
  ~SerialScope() { --depth_; }
  SerialScope(const SerialScope&) = delete;
  SerialScope& operator=(const SerialScope&) = delete;

  static bool is_active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

// Returns how many threads are worth using for work that takes roughly this many cycles.
inline int threads_for(int64_t cycles) {
  constexpr int64_t kMinCyclesPerThread = 8000;
  const int most = SerialScope::is_active() ? 1 : thread_count();
  return static_cast<int>(std::clamp<int64_t>(cycles / kMinCyclesPerThread, 1, most));
}

// Calls `task(shard)` once on each of `threads_for(cycles)` threads.
template <class Task>
void parallel_run(int64_t cycles, const Task& task) {
  const int count = threads_for(cycles);
  if (count == 1) {
    task(Shard{});
  } else {
    run_on_threads(count, [&](int index) { task(Shard{index, count}); });
  }
}

// Like `parallel_run`, but with work stealing among up to `max_shards` smaller shards. A thread runs its own
// shards first, because their data is likely to be in its cache. It then takes those of other threads,
// because cores differ in speed.
template <class Task>
void parallel_run_with_stealing(int64_t cycles, int64_t max_shards, const Task& task) {
  constexpr int64_t kMinCyclesPerShard = 20000;
  constexpr int64_t kMaxShardsPerThread = 8;
  const int threads = threads_for(cycles);
  const auto shards_per_thread = static_cast<int>(
      std::min(std::min(cycles / kMinCyclesPerShard, max_shards) / threads, kMaxShardsPerThread));
  if (threads == 1 || shards_per_thread <= 1) {
    return parallel_run(cycles, task);
  }
  std::vector<std::atomic<int>> taken(threads);
  run_on_threads(threads, [&](int thread) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (thread + turn) % threads;
      for (int shard = taken[owner]++; shard < shards_per_thread; shard = taken[owner]++) {
        task(Shard{owner * shards_per_thread + shard, threads * shards_per_thread});
      }
    }
  });
}

}  // namespace turbo
