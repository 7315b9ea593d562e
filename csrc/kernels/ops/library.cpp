// The ops that describe the library itself.
#include "layers/isa.h"
#include "layers/require.h"
#include "layers/threads.h"
#include "ops/torch.h"

namespace turbo {

namespace {

// The version goes up when ops are added. A released op never changes.
constexpr int64_t kVersion = 5;

int64_t version() { return kVersion; }

int64_t require_version(int64_t needed) {
  require(needed <= kVersion, "this model needs version ", needed, " of the kernel library, but version ",
          kVersion, " is loaded. Upgrade jitquant, and load the file that `jitquant library` names.");
  return needed;
}

std::string instruction_set() { return kernels().name; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& isa : available_kernels()) {
    names.emplace_back(isa.name);
  }
  return names;
}

// TorchScript has no op that gives this.
int64_t threads() { return thread_count(); }

int64_t multiply_at_peak(int64_t rounds) {
  require(rounds >= 0 && rounds <= INT32_MAX, "rounds is from 0 to ", INT32_MAX, ", not ", rounds, ".");
  return kernels().multiply_at_peak(rounds);
}

const Op kOps[] = {
    {"version() -> int", TORCH_BOX(&version), kAnyDevice},
    {"require_version(int needed) -> int", TORCH_BOX(&require_version), kAnyDevice},
    {"instruction_set() -> str", TORCH_BOX(&instruction_set), kAnyDevice},
    {"instruction_sets() -> str[]", TORCH_BOX(&instruction_sets), kAnyDevice},
    {"thread_count() -> int", TORCH_BOX(&threads), kAnyDevice},
    {"multiply_at_peak(int rounds) -> int", TORCH_BOX(&multiply_at_peak), kAnyDevice},
};

}  // namespace

}  // namespace turbo
