#include "layers/norms.h"

#include <atomic>

#include "layers/instruction_sets.h"
#include "layers/threads.h"

namespace turbo {

bool normalize_rows(const Normalization& first, int64_t rows) {
  std::atomic<bool> is_finite = true;
  in_parallel(rows * first.features, [&](Share share) {
    const auto [begin, end] = share.of(rows);
    for (int64_t index = begin; index < end; ++index) {
      const auto move_on = [&](auto* start) {
        return start == nullptr ? start : start + index * first.features;
      };
      Normalization row = first;
      row.x = move_on(first.x);
      row.residual = move_on(first.residual);
      row.sum = move_on(first.sum);
      row.result = move_on(first.result);
      if (!kernels().normalize(row)) {
        is_finite = false;
      }
    }
  });
  return is_finite;
}

}  // namespace turbo
