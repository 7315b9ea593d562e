#include "ops/pack_memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <mutex>

namespace turbo {

namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kSlab = 16 * kHugePage;
// Smaller packs stay in the cache, and a small model should not pay for a whole huge page.
constexpr int64_t kLeastInSlab = int64_t{128} << 10;

std::shared_ptr<char> new_slab(int64_t bytes) {
  void* memory = std::aligned_alloc(kHugePage, round_up(bytes, kHugePage));
  require(memory != nullptr, "there is no memory for ", bytes, " bytes of weights.");
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<char*>(memory), std::free};
}

// The pointer keeps its whole slab alive.
std::shared_ptr<char> place_for(int64_t bytes) {
  if (bytes > kSlab / 4) {
    return new_slab(bytes);
  }
  static std::mutex mutex;
  static std::weak_ptr<char> current;
  static int64_t used = 0;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<char> slab = current.lock();
  if (slab == nullptr || used + bytes > kSlab) {
    slab = new_slab(kSlab);
    current = slab;
    used = 0;
  }
  char* start = slab.get() + used;
  used += round_up(bytes, kWidestVector);
  return {slab, start};
}

}  // namespace

Array empty_pack(int64_t bytes) {
  if (bytes < kLeastInSlab) {
    return Array::empty({bytes}, kLevels);
  }
  const std::shared_ptr<char> place = place_for(bytes);
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return Array(torch::stable::from_blob(place.get(), {bytes}, {1}, cpu, kLevels, [place](void*) {}));
}

}  // namespace turbo
