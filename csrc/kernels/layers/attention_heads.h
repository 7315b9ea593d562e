// Runs attention on one thread, for one chunk of a head's queries at a time. Each class owns the scratch
// memory of its kernels, and packs keys and values only when they differ from those of its last call.
#pragma once

#include <optional>

#include "layers/buffer_pool.h"

namespace turbo {

// A head's queries are given to threads in chunks of this size.
constexpr int64_t kQueriesPerChunk = 96;
static_assert(kQueriesPerChunk % kQueryBlock == 0 && kQueriesPerChunk % kInt16QueryBlock == 0);

// Remembers which keys and values are packed.
class PackedHead {
 public:
  // Returns true if those of `params` are others, which the caller must then pack.
  bool changes_to(const AttentionParams& params);

 private:
  const float* keys_ = nullptr;
  const float* values_ = nullptr;
};

// All calls must have the same sizes of keys and values.
class FloatHeads {
 public:
  // Returns false if it meets NaN or infinity.
  [[nodiscard]] bool run(AttentionParams params);

 private:
  std::optional<Scratch<float>> scratch_;
  PackedHead packed_;
  float key_absmax_ = 0;
};

class Int16Heads {
 public:
  // `params` gives the sizes of the keys and values, and `positions` counts a head's queries.
  Int16Heads(const AttentionParams& params, int64_t positions, bool scans_masks);

  // Heads that have the same `mask_id` must have the same masks. The queries that the 16-bit kernel declines
  // run on `floats`.
  [[nodiscard]] bool run(AttentionParams params, int64_t mask_id, FloatHeads& floats);

 private:
  const bool scans_masks_;
  const int64_t padded_keys_;
  const Scratch<int32_t> keys_;
  const Scratch<int32_t> values_;
  const Scratch<float> per_key_;
  const Scratch<float> scores_;
  const Scratch<int16_t> rows_;
  const Scratch<KeySpan> spans_;
  // For each chunk, this says whose masks its spans were found in.
  std::vector<int64_t> mask_ids_;
  PackedHead packed_;
  float max_key_norm_ = 0;
};

}  // namespace turbo
