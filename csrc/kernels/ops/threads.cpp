// The layers run on torch's threads.
#include "layers/threads.h"

#include "ops/torch.h"

namespace turbo {

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void run_on_threads(int count, const std::function<void(int index)>& task) {
  torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      task(static_cast<int>(index));
    }
  });
}

}  // namespace turbo
