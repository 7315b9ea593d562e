// Attention on floats, with the RoPE that comes before it.
#pragma once

#include <cmath>
#include <optional>

#include "layers/head_layout.h"

namespace turbo {

// A mask has the axes (batch, head, query, key), and is absent if its data is null. `AttentionParams`
// explains the fields that it shares with this struct.
struct AttentionLayer {
  HeadTensor<const float> queries;
  CacheTensor keys;
  CacheTensor values;
  HeadTensor<const float> biases[2];
  HeadTensor<const uint8_t> bool_mask;
  bool masked_value = false;
  bool is_causal = false;
  float scale = 1;
  // A masked key gets this score.
  float fill = -INFINITY;
  bool zero_masked_rows = false;
  // Each head of the keys and values is repeated this many times.
  int64_t repeats = 1;
  // If this is true, any number of query heads may share a repeated head, as with torch's `enable_gqa`.
  bool is_grouped = false;
  // If this is true, operands are quantized to 16 bits wherever that is faster and accurate.
  bool allows_int16 = false;

  bool has_dense_rows() const {
    return queries.has_dense_rows() && keys.has_dense_rows() && values.has_dense_rows();
  }
  // Broadcasts the operands, and returns the sizes of the output. Returns nothing if their sizes do not match
  // or one is empty.
  std::optional<HeadSizes> broadcast_operands();
  // Call `broadcast_operands` first. Returns false if it meets NaN or infinity, and the output is then
  // invalid.
  [[nodiscard]] bool run(const HeadTensor<float>& output) const;
};

// Computes `x * cos + cat(-second half of x, first half of x) * sin`. All four tensors must have equal sizes
// and contiguous rows.
void apply_rope(const HeadTensor<const float>& x, const HeadTensor<const float>& cos,
                const HeadTensor<const float>& sin, const HeadTensor<float>& output);

}  // namespace turbo
