// Shares work among threads, and gives each its scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels.h"

namespace turbo {

// The host defines these two: ops/threads.cpp with torch's threads, and the tests with their own.
int thread_count();
void run_on_threads(int count, const std::function<void(int index)>& task);

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// One thread's part of some work.
struct Share {
  int index = 0;
  int count = 1;

  // This share of `total` things. It starts at a multiple of `unit`, and may be empty.
  Range of(int64_t total, int64_t unit = 1) const {
    const int64_t units = divide_up(total, unit);
    return {std::min(total, units * index / count * unit),
            std::min(total, units * (index + 1) / count * unit)};
  }
};

// How many threads gain from work of roughly this cost.
inline int threads_for(int64_t cycles) {
  constexpr int64_t kLeastCyclesPerThread = 8000;
  return static_cast<int>(std::clamp<int64_t>(cycles / kLeastCyclesPerThread, 1, thread_count()));
}

// Calls `task(share)` once on each of those threads.
template <class Task>
void in_parallel(int64_t cycles, const Task& task) {
  const int count = threads_for(cycles);
  if (count == 1) {
    task(Share{});
  } else {
    run_on_threads(count, [&](int index) { task(Share{index, count}); });
  }
}

// The same, in up to `most` smaller shares. A thread does its own first, as their data is likely in its
// cache, and then helps the others, as cores differ in speed.
template <class Task>
void in_pieces(int64_t cycles, int64_t most, const Task& task) {
  constexpr int64_t kLeastCyclesPerPiece = 20000;
  constexpr int64_t kMostPiecesPerThread = 8;
  const int threads = threads_for(cycles);
  const auto each = static_cast<int>(
      std::min(std::min(cycles / kLeastCyclesPerPiece, most) / threads, kMostPiecesPerThread));
  if (threads == 1 || each <= 1) {
    return in_parallel(cycles, task);
  }
  std::vector<std::atomic<int>> taken(threads);
  run_on_threads(threads, [&](int thread) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (thread + turn) % threads;
      for (int piece = taken[owner]++; piece < each; piece = taken[owner]++) {
        task(Share{owner * each + piece, threads * each});
      }
    }
  });
}

// Memory that is not cleared, and starts on a cache line.
template <class Element>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(new char[count * sizeof(Element) + kWidestVector]) {
    size_t room = count * sizeof(Element) + kWidestVector;
    void* start = memory_.get();
    data_ = static_cast<Element*>(std::align(kWidestVector, count * sizeof(Element), start, room));
  }

  Element* data() const { return data_; }
  Element& operator[](int64_t index) const { return data_[index]; }

 private:
  std::unique_ptr<char[]> memory_;
  Element* data_;
};

}  // namespace turbo
