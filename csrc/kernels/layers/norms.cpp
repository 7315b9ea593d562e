#include "layers/norms.h"

#include <atomic>

#include "layers/isa.h"
#include "layers/threads.h"

namespace turbo {

bool normalize_rows(const NormParams& first, int64_t rows) {
  std::atomic<bool> is_finite = true;
  parallel_run(rows * first.features, [&](Shard shard) {
    const auto [begin, end] = shard.range_of(rows);
    for (int64_t index = begin; index < end; ++index) {
      const auto advanced = [&](auto* start) {
        return start == nullptr ? start : start + index * first.features;
      };
      NormParams row = first;
      row.x = advanced(first.x);
      row.residual = advanced(first.residual);
      row.sum = advanced(first.sum);
      row.output = advanced(first.output);
      if (!kernels().normalize(row)) {
        is_finite = false;
      }
    }
  });
  return is_finite;
}

}  // namespace turbo
