#include "layers/norms.h"

#include <atomic>

#include "layers/isa.h"
#include "layers/threads.h"

namespace turbo {

bool normalize_rows(const NormParams& first, int64_t rows) {
  std::atomic<bool> is_finite = true;
  parallel_run(rows * first.features, [&](Shard shard) {
    const auto [begin, end] = shard.range_of(rows);
    const auto advanced = [offset = begin * first.features](auto* start) {
      return start == nullptr ? start : start + offset;
    };
    NormParams part = first;
    part.x = advanced(first.x);
    part.residual = advanced(first.residual);
    part.sum = advanced(first.sum);
    part.output = advanced(first.output);
    if (!kernels().normalize(part, end - begin)) {
      is_finite = false;
    }
  });
  return is_finite;
}

}  // namespace turbo
