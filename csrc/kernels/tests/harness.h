// The test harness. Tests call layers/ on buffers of exactly the documented size, so that a sanitizer sees
// any stray access, and compare the results with naive loops in doubles.
#pragma once

#include <initializer_list>
#include <vector>

#include "layers/post_ops.h"

namespace turbo::tests {

using Doubles = std::vector<double>;

// Floats, or quantized values with their qparams.
struct Buffer {
  std::vector<float> floats;
  std::vector<uint8_t> quantized;
  bool is_float = false;
  QParams qparams;

  const void* data() const { return is_float ? static_cast<const void*>(floats.data()) : quantized.data(); }
  InputView input() const { return {data(), is_float, qparams}; }
  OutputView output() { return {const_cast<void*>(data()), is_float, qparams}; }
  double dequantized(int64_t index) const;
};

// The random source of one test case. It gives the same values on every platform, provided that no call draws
// twice among its arguments, because C++ leaves their order unspecified.
class Rng {
 public:
  explicit Rng(uint64_t seed) : state_(seed) {}

  int64_t between(int64_t low, int64_t high);
  int64_t pick(std::initializer_list<int64_t> choices);
  bool one_in(int64_t count) { return between(1, count) == 1; }
  float uniform(float low, float high);
  // Returns a count near the width of some vector or tile.
  int64_t channels();
  Activation activation();

  // Returns any numbers in the range, or sometimes only its two ends.
  std::vector<uint8_t> bytes(int64_t count, int low = 0, int high = 255);
  std::vector<float> floats(int64_t count, float low = -2, float high = 2);
  Buffer buffer(int64_t count, bool is_float);

 private:
  uint64_t state_;
};

double activated(double x, const Activation& activation);

// Each of these throws if its check fails. `expect_close` also adds the output to the digest that all ISAs
// must share.
void expect(bool holds, const char* what);
// `tolerance` is for floats, and is relative to the largest value.
void expect_close(const Buffer& actual, const Doubles& expected, double tolerance = 1e-5);

// A static Test object registers a test, which is run with that many seeds.
struct Test {
  Test(const char* name, int seeds, void (*run)(Rng&));
};

}  // namespace turbo::tests
