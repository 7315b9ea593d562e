#include "layers/attention_heads.h"

#include <algorithm>
#include <cmath>

#include "layers/isa.h"

namespace turbo {

namespace {

// Returns the parameters for only some of the queries.
AttentionParams narrowed(AttentionParams params, int64_t first, int64_t count) {
  const auto skip_rows = [=](auto& matrix) {
    matrix.data += matrix.data == nullptr ? 0 : first * matrix.row_stride;
  };
  skip_rows(params.queries);
  skip_rows(params.biases[0]);
  skip_rows(params.biases[1]);
  skip_rows(params.bool_mask);
  params.output += first * params.output_stride;
  params.first_query += first;
  params.query_count = count;
  return params;
}

}  // namespace

bool PackedHead::changes_to(const AttentionParams& params) {
  const bool differs = keys_ != params.keys.data || values_ != params.values.data;
  keys_ = params.keys.data;
  values_ = params.values.data;
  return differs;
}

bool FloatHeads::run(AttentionParams params) {
  const int64_t padded_keys = round_up(params.key_count, kMaxAttentionTile);
  const int64_t keys = padded_keys * params.head_dim;
  const int64_t values = params.key_count * round_up(params.value_dim, kMaxAttentionTile);
  const int64_t scores = kQueryBlock * padded_keys;
  if (!scratch_) {
    scratch_.emplace(keys + values + scores + kQueryBlock * params.head_dim + kMaxAttentionTile);
  }
  params.packed_keys = scratch_->data();
  params.packed_values = params.packed_keys + keys;
  params.scores = params.packed_values + values;
  params.query_block = params.scores + scores;
  if (packed_.changes_to(params)) {
    key_absmax_ = kernels().pack_kv(params);
  }
  return kernels().attention_packed(params, key_absmax_);
}

Int16Heads::Int16Heads(const AttentionParams& params, int64_t positions, bool scans_masks)
    : scans_masks_(scans_masks),
      padded_keys_(round_up(params.key_count, kInt16KeyStep)),
      keys_(padded_keys_ * divide_up(params.head_dim, 2)),
      values_(padded_keys_ / 2 * round_up(params.value_dim, kMaxVectorBytes / sizeof(int32_t))),
      per_key_(4 * padded_keys_),
      scores_(kInt16QueryBlock * int16_score_stride(params.key_count)),
      rows_(kInt16QueryBlock * std::max<int64_t>(int16_row_stride(params.head_dim), kInt16KeyTile)),
      spans_(positions),
      mask_ids_(divide_up(positions, kQueriesPerChunk), -1) {
  std::fill_n(per_key_.data(), padded_keys_, 0.F);
  std::fill_n(per_key_.data() + padded_keys_, padded_keys_, -INFINITY);
}

bool Int16Heads::run(AttentionParams params, int64_t mask_id, FloatHeads& floats) {
  const Kernels& isa = kernels();
  KeySpan* const spans = &spans_[params.first_query];
  const Int16Attention state{spans,
                             per_key_.data(),
                             keys_.data(),
                             values_.data(),
                             per_key_.data() + 2 * padded_keys_,
                             per_key_.data() + 3 * padded_keys_,
                             rows_.data()};
  params.scores = scores_.data();
  if (packed_.changes_to(params)) {
    max_key_norm_ = isa.pack_kv_int16(params, state);
  }
  if (max_key_norm_ == INFINITY) {
    return floats.run(params);
  }
  if (int64_t& scanned = mask_ids_[params.first_query / kQueriesPerChunk]; scanned != mask_id) {
    isa.find_key_spans(params, scans_masks_, spans);
    scanned = mask_id;
  }
  bool is_declined[kQueriesPerChunk];
  isa.attention_int16(params, state, max_key_norm_, is_declined);
  bool* const end = is_declined + params.query_count;
  for (bool* first = std::find(is_declined, end, true); first != end;) {
    bool* const last = std::find(first, end, false);
    if (!floats.run(narrowed(params, first - is_declined, last - first))) {
      return false;
    }
    first = std::find(last, end, true);
  }
  return true;
}

}  // namespace turbo
