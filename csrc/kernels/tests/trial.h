// What the tests are written with. They call layers/ on buffers of just the promised size, so that a
// sanitizer sees any stray access, and compare the results with naive loops in doubles.
#pragma once

#include <initializer_list>
#include <vector>

#include "layers/tail.h"

namespace turbo::tests {

using Reals = std::vector<double>;

// Floats, or levels on a grid.
struct Buffer {
  std::vector<float> floats;
  std::vector<uint8_t> levels;
  bool is_float = false;
  Grid grid;

  const void* data() const { return is_float ? static_cast<const void*>(floats.data()) : levels.data(); }
  Input input() const { return {data(), is_float, grid}; }
  Output output() { return {const_cast<void*>(data()), is_float, grid}; }
  double real(int64_t index) const;
};

// One seeded case. Its draws are the same on every platform, provided that no call has two of them among its
// arguments, whose order C++ leaves open.
class Trial {
 public:
  explicit Trial(uint64_t seed) : state_(seed) {}

  int64_t between(int64_t low, int64_t high);
  int64_t pick(std::initializer_list<int64_t> choices);
  bool one_in(int64_t count) { return between(1, count) == 1; }
  float uniform(float low, float high);
  // A count around the width of some vector or tile.
  int64_t channels();
  Activation activation();

  // Any numbers in the range, or at times only its ends.
  std::vector<uint8_t> bytes(int64_t count, int low = 0, int high = 255);
  std::vector<float> floats(int64_t count, float low = -2, float high = 2);
  Buffer buffer(int64_t count, bool is_float);

 private:
  uint64_t state_;
};

double activated(double x, const Activation& activation);

// Each throws if its check fails. What `expect_close` sees also goes into the digest that all sets must
// share.
void expect(bool holds, const char* what);
void expect_close(const Buffer& actual, const Reals& expected);

// A static one of these adds a test, which is run on that many seeds.
struct Test {
  Test(const char* name, int seeds, void (*run)(Trial&));
};

}  // namespace turbo::tests
