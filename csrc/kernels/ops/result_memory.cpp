#include "ops/result_memory.h"

#include <pthread.h>

#include <mutex>

#include "layers/buffer_pool.h"

namespace turbo {

namespace {

// The system's allocator reuses smaller buffers well.
constexpr int64_t kMinPooledBytes = 32 << 10;

// All threads share the pool, because any of them may free a result.
std::mutex pool_mutex;

// A fork waits for the lock, so that the child gets a whole pool that nobody holds.
const int kForkHandlers =
    pthread_atfork([] { pool_mutex.lock(); }, [] { pool_mutex.unlock(); }, [] { pool_mutex.unlock(); });

// The caller holds the lock. The pool is never destroyed, because results may outlive static objects.
BufferPool& pool() {
  static auto* const shared = new BufferPool(max_idle_bytes());
  return *shared;
}

std::optional<Allocation> take(int64_t bytes) {
  const std::scoped_lock lock(pool_mutex);
  try {
    return pool().keeps(bytes) ? std::optional(pool().take(bytes)) : std::nullopt;
  } catch (const std::bad_alloc&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<Tensor> pooled_tensor(const Sizes& sizes, const Sizes& strides, ScalarType dtype) {
  int64_t bytes = dtype == ScalarType::Half ? 2 : 1;
  if (dtype == ScalarType::Float) {
    bytes = 4;
  }
  bool is_poolable = kForkHandlers == 0 && (bytes > 1 || dtype == ScalarType::Byte);
  for (const int64_t size : sizes) {
    is_poolable &= size > 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  const auto buffer = is_poolable && bytes >= kMinPooledBytes ? take(bytes) : std::nullopt;
  if (!buffer) {
    return std::nullopt;
  }
  const auto give_back = [buffer = *buffer](void* /*data*/) {
    const std::scoped_lock lock(pool_mutex);
    pool().give_back(buffer);
  };
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(buffer->data, sizes, strides, cpu, dtype, give_back);
}

}  // namespace turbo
