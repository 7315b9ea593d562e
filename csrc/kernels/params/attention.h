// The parameters of the attention kernels.
#pragma once

#include "params/epilogue.h"

namespace turbo {

// A matrix with any strides. It holds floats, or booleans for a mask.
template <class Element>
struct MatrixView {
  const Element* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// Packed keys, packed values and rows of scores are padded to a multiple of this.
constexpr int kMaxAttentionTile = 32;
// Attention on packed keys and values takes this many queries at once.
constexpr int kQueryBlock = 6;

// Attention for some queries of one head. A score is `scale * dot(query, key)` plus the biases, or -infinity
// if the key is masked.
struct AttentionParams {
  MatrixView<float> queries;
  MatrixView<float> keys;
  MatrixView<float> values;
  MatrixView<float> biases[2];
  // A key is masked where `bool_mask` equals `masked_value`.
  MatrixView<uint8_t> bool_mask;
  bool masked_value;
  // If this is true, query i attends only to the keys up to `first_query + i`.
  bool is_causal;
  int64_t first_query;
  int64_t query_count;
  int64_t key_count;
  int64_t head_dim;
  int64_t value_dim;
  float scale;
  // The kernel fails unless each query's highest score is above `min_row_max`. With `zero_masked_rows`, a
  // query whose keys are all masked gives zeros instead.
  float min_row_max;
  bool zero_masked_rows;
  float* output;
  int64_t output_stride;
  // These point to scratch memory. The last two have kQueryBlock rows.
  float* packed_keys;
  float* packed_values;
  float* query_block;
  float* scores;
};

// A few queries that share their keys and values, as in decoding. Each has AttentionParams of its own, whose
// keys and values are ignored. They have the same sizes and the same `scores`, with a row for each.
struct DecodingParams {
  const AttentionParams* queries;
  int count;
  // These hold floats, or the bits of float16. Each row is contiguous.
  MatrixView<void> keys;
  MatrixView<void> values;
  bool is_float16;
};

constexpr int kMaxDecodingQueries = 4;

// The 16-bit attention kernel takes this many queries at once. It skips masked keys in steps of
// kInt16KeyStep, and gives each query's softmax weights one scale for each tile of keys.
constexpr int kInt16QueryBlock = 16;
constexpr int kInt16KeyStep = 16;
constexpr int kInt16KeyTile = 256;

constexpr int64_t int16_row_stride(int64_t features) { return round_up(features, kMaxVectorBytes / 2); }
// Rows that are a power of two apart would map to the same cache sets.
constexpr int64_t int16_score_stride(int64_t keys) { return round_up(keys, kInt16KeyStep) | kInt16KeyStep; }

// All keys outside this range are masked for a query. With `is_prefix`, the range starts at the first key,
// and no key in it has a bias or a mask.
struct KeySpan {
  int begin;
  int end;
  bool is_prefix;
};

// What attention with 16-bit operands needs besides its AttentionParams, whose `scores` must have
// kInt16QueryBlock rows. A count of keys here is rounded up to a multiple of kInt16KeyStep.
struct Int16Attention {
  // There is a span for each query.
  const KeySpan* spans;
  // This is a zero for each key, followed by -infinity for each key.
  const float* prefix_masks;
  // `pack_kv_int16` writes these four. An element of the first two holds two int16.
  int32_t* keys;
  int32_t* values;
  float* key_norms;
  float* value_ranges;
  // This is scratch memory for kInt16QueryBlock quantized queries, or as many tiles of softmax weights.
  int16_t* rows;
};

}  // namespace turbo
