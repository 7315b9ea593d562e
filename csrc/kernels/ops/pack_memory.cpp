#include "ops/pack_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <mutex>

namespace turbo {

namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kSlab = 16 * kHugePage;
// Smaller packs stay in the cache, and a small model should not pay for a whole huge page.
constexpr int64_t kMinInSlab = int64_t{128} << 10;

// Mapped pages that no pack has taken yet.
class Slab {
 public:
  // The caller owns the pages, and unmaps them.
  char* take(int64_t bytes) {
    if (bytes > size_) {
      renew(std::max(kSlab, round_up(bytes, kHugePage)));
    }
    char* taken = start_;
    start_ += bytes;
    size_ -= bytes;
    return taken;
  }

 private:
  void renew(int64_t bytes) {
    // The extra huge page leaves room to align the slab.
    void* mapped =
        mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapped != MAP_FAILED, "there is no memory for ", bytes, " bytes of weights.");
    if (size_ > 0) {
      munmap(start_, size_);
    }
    const int64_t lead = kHugePage - static_cast<int64_t>(reinterpret_cast<uintptr_t>(mapped) % kHugePage);
    munmap(mapped, lead);
    start_ = static_cast<char*>(mapped) + lead;
    size_ = bytes + kHugePage - lead;
#ifdef MADV_HUGEPAGE
    madvise(start_, size_, MADV_HUGEPAGE);
#endif
  }

  char* start_ = nullptr;
  int64_t size_ = 0;
};

char* take_pages(int64_t bytes) {
  static std::mutex mutex;
  static Slab slab;
  const std::scoped_lock lock(mutex);
  return slab.take(bytes);
}

}  // namespace

Array empty_pack(int64_t bytes) {
  if (bytes < kMinInSlab) {
    return Array::unpooled({bytes}, kUInt8, {1});
  }
  const int64_t mapped = round_up(bytes, sysconf(_SC_PAGESIZE));
  const auto unmap = [mapped](void* start) { munmap(start, mapped); };
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return Array(torch::stable::from_blob(take_pages(mapped), {bytes}, {1}, cpu, kUInt8, unmap));
}

}  // namespace turbo
