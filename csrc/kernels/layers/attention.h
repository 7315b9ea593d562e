// Attention in float32, with the rotary embedding and the cache that come before it.
#pragma once

#include <cmath>
#include <optional>

#include "layers/heads.h"

namespace turbo {

// Masks have the axes (batch, head, query, key), and are absent without data. `Attention` explains the rest.
struct AttentionLayer {
  Heads<const float> queries;
  Heads<const float> keys;
  Heads<const float> values;
  Heads<const float> biases[2];
  Heads<const uint8_t> flags;
  bool hiding_flag = false;
  bool is_causal = false;
  float scale = 1;
  // The score of a hidden key.
  float fill = -INFINITY;
  bool blind_gives_zeros = false;
  // Each head of the keys and values stands for this many.
  int64_t repeats = 1;
  // Whether any number of query heads may share one of those.
  bool is_grouped = false;

  // Broadcasts the operands, and gives the result's sizes. Gives none if they do not fit, or one is empty.
  std::optional<HeadSizes> fit();
  // Needs `fit` first. Gives false, and no result, if it meets NaN or infinity.
  [[nodiscard]] bool run(const Heads<float>& result) const;
};

// `x * cos + cat(-second half of x, first half) * sin`. All have equal sizes and dense rows.
void embed_positions(const Heads<const float>& x, const Heads<const float>& cos,
                     const Heads<const float>& sin, const Heads<float>& result);

// Joins two tensors with dense rows along their positions, into a result whose positions are dense too.
void append_positions(const Heads<const float>& cache, const Heads<const float>& x,
                      const Heads<float>& result);

}  // namespace turbo
