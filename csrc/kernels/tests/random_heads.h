// Random operands of attention, and outputs for it.
#pragma once

#include "layers/head_layout.h"
#include "tests/harness.h"

namespace turbo::tests {

inline HeadLayout random_layout(Rng& rng, const HeadSizes& sizes, bool has_dense_rows) {
  if (has_dense_rows || !rng.one_in(4)) {
    return dense_layout(4, sizes, rng.one_in(2));
  }
  HeadLayout layout =
      dense_layout(4, {sizes[kBatch], sizes[kHead], sizes[kFeature], sizes[kPosition]}, false);
  layout.swap_last_axes();
  return layout;
}

struct RandomHeads {
  HeadTensor<const float> heads;
  std::vector<float> floats;

  RandomHeads(Rng& rng, const HeadSizes& sizes, bool has_dense_rows = false)
      : heads{random_layout(rng, sizes, has_dense_rows)}, floats(rng.floats(heads.elements(), -1, 1)) {
    heads.data = floats.data();
  }

  double at(int64_t batch, int64_t head, int64_t position, int64_t feature) const {
    return heads.row(batch, head, position)[feature * heads.strides[kFeature]];
  }
};

// Calls `visit(batch, head, position)` in the order of a contiguous tensor.
template <class Visit>
void for_each_row(const HeadSizes& sizes, Visit visit) {
  for (int64_t row = 0; row < sizes[kBatch] * sizes[kHead] * sizes[kPosition]; ++row) {
    visit(row / sizes[kPosition] / sizes[kHead], row / sizes[kPosition] % sizes[kHead],
          row % sizes[kPosition]);
  }
}

struct OutputHeads {
  HeadTensor<float> heads;
  Buffer buffer;

  OutputHeads(Rng& rng, const HeadSizes& sizes)
      : heads{dense_layout(4, sizes, false)}, buffer(rng.buffer(heads.elements(), true)) {
    heads.data = buffer.floats.data();
  }
};

}  // namespace turbo::tests
