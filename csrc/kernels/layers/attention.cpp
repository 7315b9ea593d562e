#include "layers/attention.h"

#include <algorithm>
#include <atomic>

#include "layers/attention_heads.h"
#include "layers/isa.h"
#include "layers/kv_cache.h"
#include "layers/threads.h"

namespace turbo {
namespace {

// With at most this many queries for each key head, packing the keys and values costs more than it saves.
constexpr int64_t kMaxUnpackedQueries = 6;
// A cache in float16 is read in place for this many positions, so that a pass that verifies proposed tokens
// gives the bits of single steps.
constexpr int64_t kMaxDecodingPositions = 8;
// A mask that differs between heads is searched for keys to skip only if it has more keys than this.
constexpr int64_t kMaxUnscannedKeys = 64;
// The kernels hold key indices in floats, which are exact up to this count.
constexpr int64_t kMaxKeys = 1 << 23;
// A fill value this far below the highest score gets a softmax weight of zero, as -infinity does.
constexpr float kFillMargin = 64;

template <class Element>
MatrixView<Element> matrix_of(const HeadTensor<const Element>& x, int64_t batch, int64_t head,
                              int64_t first_row = 0) {
  if (x.data == nullptr) {
    return {};
  }
  return {x.row(batch, head, first_row), x.strides[kPosition], x.has_dense_rows() ? 1 : x.strides[kFeature]};
}

// Returns the parameters that are the same for all heads and queries.
AttentionParams common_params(const AttentionLayer& layer) {
  AttentionParams params{};
  params.masked_value = layer.masked_value;
  params.is_causal = layer.is_causal;
  params.key_count = layer.keys.sizes[kPosition];
  params.head_dim = layer.keys.sizes[kFeature];
  params.value_dim = layer.values.sizes[kFeature];
  params.scale = layer.scale;
  params.min_row_max = layer.fill + kFillMargin;
  params.zero_masked_rows = layer.zero_masked_rows;
  return params;
}

// Points the parameters at some queries of one head.
void select_queries(AttentionParams& params, const AttentionLayer& layer, const HeadTensor<float>& output,
                    int64_t batch, int64_t head, Range positions) {
  params.first_query = positions.begin;
  params.query_count = positions.size();
  params.queries = matrix_of(layer.queries, batch, head, positions.begin);
  params.biases[0] = matrix_of(layer.biases[0], batch, head, positions.begin);
  params.biases[1] = matrix_of(layer.biases[1], batch, head, positions.begin);
  params.bool_mask = matrix_of(layer.bool_mask, batch, head, positions.begin);
  params.output = output.row(batch, head, positions.begin);
  params.output_stride = output.strides[kPosition];
}

bool is_decoding(const AttentionLayer& layer) {
  const int64_t positions = layer.queries.sizes[kPosition];
  const int64_t group = layer.queries.sizes[kHead] / layer.keys.sizes[kHead];
  // A short sequence that attends to itself runs on the kernel that it would run on if it were padded.
  const bool has_few_queries =
      layer.keys.is_float16 ? positions <= kMaxDecodingPositions : group * positions <= kMaxUnpackedQueries;
  return layer.has_dense_rows() && layer.keys.is_float16 == layer.values.is_float16 &&
         (positions == 1 || (has_few_queries && layer.keys.sizes[kPosition] != positions));
}

// The queries of the heads that share keys and values read them together, and in place.
bool run_decoding(const AttentionLayer& layer, const HeadTensor<float>& output) {
  const int64_t positions = layer.queries.sizes[kPosition];
  const int64_t key_heads = layer.keys.sizes[kHead];
  const int64_t key_count = layer.keys.sizes[kPosition];
  const int64_t group = layer.queries.sizes[kHead] / key_heads;
  const int64_t rows = group * positions;
  std::atomic<bool> succeeded = true;
  parallel_run(layer.queries.elements() * key_count / 4, [&](Shard shard) {
    const Scratch<float> scores(kMaxDecodingQueries * round_up(key_count, kMaxAttentionTile));
    AttentionParams queries[kMaxDecodingQueries];
    std::fill_n(queries, kMaxDecodingQueries, common_params(layer));
    const Range own = shard.range_of(layer.queries.sizes[kBatch] * key_heads * rows);
    for (int64_t first = own.begin, count = 0; first < own.end; first += count) {
      const auto [batch, key_head] = std::div(first / rows, key_heads);
      count = std::min<int64_t>({kMaxDecodingQueries, own.end - first, rows - first % rows});
      for (int64_t index = 0; index < count; ++index) {
        const auto [head, position] = std::div(first % rows + index, positions);
        select_queries(queries[index], layer, output, batch, key_head * group + head,
                       {position, position + 1});
        queries[index].scores = scores.data();
      }
      const MatrixView<void> keys{layer.keys.row(batch, key_head, 0), layer.keys.strides[kPosition], 1};
      const MatrixView<void> values{layer.values.row(batch, key_head, 0), layer.values.strides[kPosition], 1};
      if (!kernels().attention_unpacked(
              {queries, static_cast<int>(count), keys, values, layer.keys.is_float16})) {
        succeeded = false;
      }
    }
  });
  return succeeded;
}

// The other kernels pack floats.
bool run_widened(AttentionLayer layer, CacheTensor AttentionLayer::* member,
                 const HeadTensor<float>& output) {
  CacheTensor& narrow = layer.*member;
  const Scratch<float> floats(narrow.elements());
  const CacheTensor wide{dense_layout(narrow.rank, narrow.sizes, false), floats.data(), false};
  copy_positions(narrow, wide, 0);
  narrow = wide;
  return layer.run(output);
}

}  // namespace

std::optional<HeadSizes> AttentionLayer::broadcast_operands() {
  const auto [batch, heads, positions, features] = queries.sizes;
  const int64_t key_heads = keys.sizes[kHead];
  const int64_t key_count = keys.sizes[kPosition];
  const int rank = queries.rank;
  if (rank < (is_grouped ? 3 : 2) || keys.rank != rank || values.rank != rank ||
      (repeats != 1 && rank != 4)) {
    return std::nullopt;
  }
  if (queries.elements() == 0 || keys.elements() == 0 || values.elements() == 0 || repeats < 1 ||
      repeats > heads || key_count > kMaxKeys) {
    return std::nullopt;
  }
  const int64_t kv_heads = key_heads * repeats;
  if (kv_heads != 1 && (is_grouped ? heads % kv_heads != 0 : heads != kv_heads)) {
    return std::nullopt;
  }
  const int64_t value_dim = values.sizes[kFeature];
  const bool sizes_match = keys.sizes[kFeature] == features && values.sizes[kPosition] == key_count &&
                           values.sizes[kHead] == key_heads;
  const auto fits_scores = [scores = HeadLayout{rank, {batch, heads, positions, key_count}}](auto& mask) {
    return mask.data == nullptr || mask.broadcast_to(scores);
  };
  if (!sizes_match || !keys.broadcast_to({rank, {batch, key_heads, key_count, features}}) ||
      !values.broadcast_to({rank, {batch, key_heads, key_count, value_dim}}) || !fits_scores(biases[0]) ||
      !fits_scores(biases[1]) || !fits_scores(bool_mask)) {
    return std::nullopt;
  }
  return HeadSizes{batch, heads, positions, value_dim};
}

bool AttentionLayer::run(const HeadTensor<float>& output) const {
  if (is_decoding(*this)) {
    return run_decoding(*this, output);
  }
  if (keys.is_float16 || values.is_float16) {
    return run_widened(*this, keys.is_float16 ? &AttentionLayer::keys : &AttentionLayer::values, output);
  }
  const int64_t heads = queries.sizes[kHead];
  const int64_t positions = queries.sizes[kPosition];
  const int64_t group = heads / keys.sizes[kHead];
  const int64_t key_count = keys.sizes[kPosition];
  const bool is_int16 = allows_int16 && has_dense_rows();
  const auto is_shared = [](const auto& mask) { return mask.data == nullptr || mask.strides[kHead] == 0; };
  const bool shares_masks =
      heads == 1 || (is_shared(biases[0]) && is_shared(biases[1]) && is_shared(bool_mask));
  const int64_t chunks = divide_up(positions, kQueriesPerChunk);
  std::atomic<bool> succeeded = true;
  parallel_run(queries.elements() * key_count / 4, [&](Shard shard) {
    const auto [begin, end] = shard.range_of(queries.sizes[kBatch] * heads * chunks);
    AttentionParams params = common_params(*this);
    FloatHeads floats;
    std::optional<Int16Heads> integers;
    if (is_int16) {
      integers.emplace(params, positions, shares_masks || key_count > kMaxUnscannedKeys);
    }
    for (int64_t index = begin; index < end && succeeded.load(std::memory_order_relaxed); ++index) {
      const int64_t batch = index / chunks / heads;
      const int64_t head = index / chunks % heads;
      const int64_t first = index % chunks * kQueriesPerChunk;
      select_queries(params, *this, output, batch, head,
                     {first, std::min(first + kQueriesPerChunk, positions)});
      params.keys = matrix_of(keys.floats(), batch, head / group);
      params.values = matrix_of(values.floats(), batch, head / group);
      const int64_t mask_id = batch * heads + (shares_masks ? 0 : head);
      if (!(integers ? integers->run(params, mask_id, floats) : floats.run(params))) {
        succeeded = false;
      }
    }
  });
  return succeeded;
}

void apply_rope(const HeadTensor<const float>& x, const HeadTensor<const float>& cos,
                const HeadTensor<const float>& sin, const HeadTensor<float>& output) {
  const int64_t heads = x.sizes[kHead];
  const int64_t positions = x.sizes[kPosition];
  const int64_t features = x.sizes[kFeature];
  parallel_run(x.elements() / 2, [&](Shard shard) {
    const auto [begin, end] = shard.range_of(x.sizes[kBatch] * positions);
    const auto rope = kernels().rope;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / positions;
      const int64_t pos = index % positions;
      for (int64_t head = 0; head < heads; ++head) {
        rope(x.row(batch, head, pos), cos.row(batch, head, pos), sin.row(batch, head, pos), features / 2,
             output.row(batch, head, pos));
      }
    }
  });
}

}  // namespace turbo
