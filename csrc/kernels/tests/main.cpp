// Runs every test on the ISA that the argument names, and prints a digest of each test's outputs.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <string>
#include <thread>

#include "layers/isa.h"
#include "layers/require.h"
#include "layers/threads.h"
#include "tests/harness.h"

namespace turbo {

namespace {

int threads = 1;
uint64_t digest = 0;

struct RegisteredTest {
  int seeds;
  void (*run)(tests::Rng&);
};

std::map<std::string, RegisteredTest>& registered_tests() {
  static std::map<std::string, RegisteredTest> by_name;
  return by_name;
}

void add_to_digest(const void* data, size_t size) {
  for (size_t index = 0; index < size; ++index) {
    digest = (digest ^ static_cast<const uint8_t*>(data)[index]) * 0x100000001B3;
  }
}

bool passes(const std::string& name, const RegisteredTest& test) {
  digest = 1;
  for (int seed = 0; seed < test.seeds; ++seed) {
    threads = 1 + seed % 3;
    tests::Rng rng(seed);
    try {
      test.run(rng);
    } catch (const std::exception& error) {
      std::cerr << name << " fails on " << kernels().name << " with seed " << seed << ": " << error.what()
                << '\n';
      return false;
    }
  }
  std::cout << name << ' ' << std::hex << digest << '\n';
  return true;
}

}  // namespace

int thread_count() { return threads; }

void run_on_threads(int count, const std::function<void(int index)>& task) {
  std::vector<std::thread> workers(count);
  for (int index = 0; index < count; ++index) {
    workers[index] = std::thread(task, index);
  }
  for (std::thread& worker : workers) {
    worker.join();
  }
}

tests::Test::Test(const char* name, int seeds, void (*run)(Rng&)) { registered_tests()[name] = {seeds, run}; }

void tests::expect(bool holds, const char* what) { require(holds, "expected ", what); }

void tests::expect_close(const Buffer& actual, const Doubles& expected, double tolerance) {
  expect(expected.size() == actual.floats.size() + actual.quantized.size(), "as many values");
  // Sums can cancel, so the tolerance for floats is relative to the largest value.
  double largest = 0;
  for (const double value : expected) {
    largest = std::max(largest, std::abs(value));
  }
  const QParams qparams = actual.qparams;
  // An activation function with a quantized output is accurate only to one part in 10^4.
  const double allowed =
      actual.is_float ? tolerance * (2 + largest) : qparams.scale / 2 + 1e-4 * (1 + largest);
  const double low = actual.is_float ? -INFINITY : -qparams.zero_point * double{qparams.scale};
  const double high = actual.is_float ? INFINITY : (255 - qparams.zero_point) * double{qparams.scale};
  for (int64_t index = 0; index < static_cast<int64_t>(expected.size()); ++index) {
    const double wanted = std::clamp(expected[index], low, high);
    const double found = actual.dequantized(index);
    require(std::abs(found - wanted) <= allowed, "value ", index, " is ", found, ", not ", wanted);
  }
  add_to_digest(actual.data(), expected.size() * (actual.is_float ? sizeof(float) : 1));
}

}  // namespace turbo

int main(int argc, char** argv) try {
  turbo::require(argc == 2, "usage: test_kernels INSTRUCTION_SET");
  setenv("JITQUANT_MAX_ISA", argv[1], 1);
  // Scratch memory then has exactly the size that a layer asks for.
  setenv("JITQUANT_MAX_IDLE_MB", "0", 1);
  turbo::require(std::string(turbo::kernels().name) == argv[1], "this build or this CPU lacks ", argv[1]);
  bool all_pass = true;
  for (const auto& [name, test] : turbo::registered_tests()) {
    all_pass &= turbo::passes(name, test);
  }
  return all_pass ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
