// Runs every test on the instruction set that is named, and prints a digest of each test's results.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <string>
#include <thread>

#include "layers/instruction_sets.h"
#include "layers/require.h"
#include "layers/threads.h"
#include "tests/trial.h"

namespace turbo {

namespace {

int threads = 1;
uint64_t digest = 0;

struct Entry {
  int seeds;
  void (*run)(tests::Trial&);
};

std::map<std::string, Entry>& entries() {
  static std::map<std::string, Entry> by_name;
  return by_name;
}

void add_to_digest(const void* data, size_t size) {
  for (size_t index = 0; index < size; ++index) {
    digest = (digest ^ static_cast<const uint8_t*>(data)[index]) * 0x100000001B3;
  }
}

bool passes(const std::string& name, const Entry& entry) {
  digest = 1;
  for (int seed = 0; seed < entry.seeds; ++seed) {
    threads = 1 + seed % 3;
    tests::Trial trial(seed);
    try {
      entry.run(trial);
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

tests::Test::Test(const char* name, int seeds, void (*run)(Trial&)) { entries()[name] = {seeds, run}; }

void tests::expect(bool holds, const char* what) { require(holds, "expected ", what); }

void tests::expect_close(const Buffer& actual, const Reals& expected) {
  expect(expected.size() == actual.floats.size() + actual.levels.size(), "as many values");
  // Sums cancel, so the error of floats goes by the largest value.
  double largest = 0;
  for (const double value : expected) {
    largest = std::max(largest, std::abs(value));
  }
  const Grid grid = actual.grid;
  // A curve whose result is rounded to levels is right only to one part in 10^4.
  const double allowed = actual.is_float ? 1e-5 * (2 + largest) : grid.scale / 2 + 1e-4 * (1 + largest);
  const double low = actual.is_float ? -INFINITY : -grid.zero_point * double{grid.scale};
  const double high = actual.is_float ? INFINITY : (255 - grid.zero_point) * double{grid.scale};
  for (int64_t index = 0; index < static_cast<int64_t>(expected.size()); ++index) {
    const double wanted = std::clamp(expected[index], low, high);
    const double found = actual.real(index);
    require(std::abs(found - wanted) <= allowed, "value ", index, " is ", found, ", not ", wanted);
  }
  add_to_digest(actual.data(), expected.size() * (actual.is_float ? sizeof(float) : 1));
}

}  // namespace turbo

int main(int argc, char** argv) try {
  turbo::require(argc == 2, "usage: test_kernels INSTRUCTION_SET");
  setenv("JITQUANT_MAX_ISA", argv[1], 1);
  turbo::require(std::string(turbo::kernels().name) == argv[1], "this build or this CPU lacks ", argv[1]);
  bool all_pass = true;
  for (const auto& [name, entry] : turbo::entries()) {
    all_pass &= turbo::passes(name, entry);
  }
  return all_pass ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
