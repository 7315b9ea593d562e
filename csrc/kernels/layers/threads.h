// Shares work among threads, and gives each its scratch memory.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>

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

// Calls `task(share)` on as many threads as gain from it. `cycles` is a rough cost of all the work.
template <class Task>
void in_parallel(int64_t cycles, const Task& task) {
  constexpr int64_t kLeastCyclesPerThread = 8000;
  const auto count = static_cast<int>(std::min<int64_t>(cycles / kLeastCyclesPerThread, thread_count()));
  if (count <= 1) {
    task(Share{});
  } else {
    run_on_threads(count, [&](int index) { task(Share{index, count}); });
  }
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
