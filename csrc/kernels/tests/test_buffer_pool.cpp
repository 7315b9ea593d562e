// Tests of the pool that results and scratch memory come from.
#include <algorithm>
#include <cstring>

#include "layers/buffer_pool.h"
#include "tests/harness.h"

namespace turbo::tests {

namespace {

// Each buffer in use is filled with its own number, which shows if two overlap.
void buffer_pool(Rng& rng) {
  const int64_t limit = rng.pick({0, 5000, 300000, 4000000});
  BufferPool pool(limit);
  std::vector<Allocation> in_use(rng.pick({3, 255, 300}), {nullptr, 0});
  const auto give_back = [&](size_t index) {
    if (const auto* bytes = static_cast<const uint8_t*>(in_use[index].data)) {
      const int64_t last = in_use[index].bytes - 1;
      expect(bytes[0] == index % 256 && bytes[last] == index % 256, "a buffer to keep its contents");
      pool.give_back(in_use[index]);
    }
    expect(pool.idle_bytes() <= limit, "idle memory to be bounded");
  };
  for (int step = 0; step < 1000; ++step) {
    const size_t index = rng.between(0, static_cast<int64_t>(in_use.size()) - 1);
    const int64_t bytes = rng.between(1, rng.one_in(20) ? 400000 : 9000);
    give_back(index);
    const Allocation buffer = in_use[index] = pool.take(bytes);
    expect(buffer.bytes >= bytes && buffer.bytes <= bytes + std::max<int64_t>(bytes / 4, 4096),
           "little waste");
    expect(reinterpret_cast<uintptr_t>(buffer.data) % kCacheLine == 0, "an aligned buffer");
    std::memset(buffer.data, static_cast<int>(index), buffer.bytes);
  }
  for (size_t index = 0; index < in_use.size(); ++index) {
    give_back(index);
  }
  const Allocation first = pool.take(4000);
  pool.give_back(first);
  const int64_t idle = pool.idle_bytes();
  const Allocation second = pool.take(3900);
  expect(limit == 0 || (second.data == first.data && pool.idle_bytes() == idle - first.bytes), "reuse");
  pool.give_back(second);
}

const Test kTests[] = {{"buffer_pool", 12, buffer_pool}};

}  // namespace

}  // namespace turbo::tests
