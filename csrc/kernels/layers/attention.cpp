#include "layers/attention.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "layers/instruction_sets.h"
#include "layers/threads.h"

namespace turbo {
namespace {

// Up to this many queries for a head of keys, packing that costs more than it saves.
constexpr int64_t kMostDirectQueries = 6;
// The queries of a head go to threads in pieces of this many, each of which may have to pack the keys again.
constexpr int64_t kQueriesOfPiece = 16 * kQueryBlock;
// Kernels count keys in floats.
constexpr int64_t kMostKeys = 1 << 23;
// A fill that is this far below the highest score gets no share, like -infinity.
constexpr float kFillMargin = 64;

template <class Element>
Matrix<Element> matrix_of(const Heads<const Element>& x, int64_t batch, int64_t head, int64_t first_row = 0) {
  if (x.data == nullptr) {
    return {};
  }
  return {x.row(batch, head, first_row), x.strides[kPosition], x.has_dense_rows() ? 1 : x.strides[kFeature]};
}

// What is the same for all heads and queries.
Attention common_task(const AttentionLayer& layer) {
  Attention task{};
  task.hiding_flag = layer.hiding_flag;
  task.is_causal = layer.is_causal;
  task.key_count = layer.keys.sizes[kPosition];
  task.features = layer.keys.sizes[kFeature];
  task.value_features = layer.values.sizes[kFeature];
  task.scale = layer.scale;
  task.least_top = layer.fill + kFillMargin;
  task.blind_gives_zeros = layer.blind_gives_zeros;
  return task;
}

// Points the task to new scratch memory, and gives its owner.
Scratch<float> lend_scratch(Attention& task, bool is_direct) {
  const int64_t padded_keys = round_up(task.key_count, kWidestTile);
  const int64_t keys = is_direct ? 0 : padded_keys * task.features;
  const int64_t values = is_direct ? 0 : task.key_count * round_up(task.value_features, kWidestTile);
  const int64_t scores = kQueryBlock * padded_keys;
  Scratch<float> scratch(keys + values + scores + kQueryBlock * task.features + kWidestTile);
  task.packed_keys = scratch.data();
  task.packed_values = task.packed_keys + keys;
  task.scores = task.packed_values + values;
  task.block_of_queries = task.scores + scores;
  return scratch;
}

}  // namespace

std::optional<HeadSizes> AttentionLayer::fit() {
  const auto [batch, heads, positions, features] = queries.sizes;
  const int64_t key_heads = keys.sizes[kHead];
  const int64_t key_count = keys.sizes[kPosition];
  const int rank = queries.rank;
  if (rank < (is_grouped ? 3 : 2) || keys.rank != rank || values.rank != rank ||
      (repeats != 1 && rank != 4)) {
    return std::nullopt;
  }
  if (queries.elements() == 0 || keys.elements() == 0 || values.elements() == 0 || repeats < 1 ||
      repeats > heads || key_count > kMostKeys) {
    return std::nullopt;
  }
  const int64_t shared = key_heads * repeats;
  if (shared != 1 && (is_grouped ? heads % shared != 0 : heads != shared)) {
    return std::nullopt;
  }
  const int64_t value_features = values.sizes[kFeature];
  const bool is_alike = keys.sizes[kFeature] == features && values.sizes[kPosition] == key_count &&
                        values.sizes[kHead] == key_heads;
  const auto fits_scores = [scores = HeadLayout{rank, {batch, heads, positions, key_count}}](auto& mask) {
    return mask.data == nullptr || mask.broadcast_to(scores);
  };
  if (!is_alike || !keys.broadcast_to({rank, {batch, key_heads, key_count, features}}) ||
      !values.broadcast_to({rank, {batch, key_heads, key_count, value_features}}) ||
      !fits_scores(biases[0]) || !fits_scores(biases[1]) || !fits_scores(flags)) {
    return std::nullopt;
  }
  return HeadSizes{batch, heads, positions, value_features};
}

bool AttentionLayer::run(const Heads<float>& result) const {
  const int64_t heads = queries.sizes[kHead];
  const int64_t positions = queries.sizes[kPosition];
  const int64_t group = heads / keys.sizes[kHead];
  const bool is_direct = (positions == 1 || group * positions <= kMostDirectQueries) &&
                         queries.has_dense_rows() && keys.has_dense_rows() && values.has_dense_rows();
  const int64_t pieces = divide_up(positions, kQueriesOfPiece);
  const int64_t cycles = queries.elements() * keys.sizes[kPosition] / 4;
  std::atomic<bool> is_right = true;
  in_parallel(cycles, [&](Share share) {
    const auto [begin, end] = share.of(queries.sizes[kBatch] * heads * pieces);
    Attention task = common_task(*this);
    const Scratch<float> scratch = lend_scratch(task, is_direct);
    task.result_pitch = result.strides[kPosition];
    float largest_key = 0;
    for (int64_t index = begin; index < end && is_right.load(std::memory_order_relaxed); ++index) {
      const int64_t batch = index / pieces / heads;
      const int64_t head = index / pieces % heads;
      const int64_t first = index % pieces * kQueriesOfPiece;
      task.first_query = first;
      task.query_count = std::min(kQueriesOfPiece, positions - first);
      task.queries = matrix_of(queries, batch, head, first);
      task.keys = matrix_of(keys, batch, head / group);
      task.values = matrix_of(values, batch, head / group);
      task.biases[0] = matrix_of(biases[0], batch, head, first);
      task.biases[1] = matrix_of(biases[1], batch, head, first);
      task.flags = matrix_of(flags, batch, head, first);
      task.result = result.row(batch, head, first);
      if (!is_direct && (index == begin || index % (pieces * group) == 0)) {
        largest_key = kernels().pack_keys(task);
      }
      if (!(is_direct ? kernels().attend_directly(task) : kernels().attend(task, largest_key))) {
        is_right = false;
      }
    }
  });
  return is_right;
}

void embed_positions(const Heads<const float>& x, const Heads<const float>& cos,
                     const Heads<const float>& sin, const Heads<float>& result) {
  const int64_t heads = x.sizes[kHead];
  const int64_t positions = x.sizes[kPosition];
  const int64_t features = x.sizes[kFeature];
  in_parallel(x.elements() / 2, [&](Share share) {
    const auto [begin, end] = share.of(x.sizes[kBatch] * positions);
    const auto turn_pairs = kernels().turn_pairs;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / positions;
      const int64_t at = index % positions;
      for (int64_t head = 0; head < heads; ++head) {
        turn_pairs(x.row(batch, head, at), cos.row(batch, head, at), sin.row(batch, head, at), features / 2,
                   result.row(batch, head, at));
      }
    }
  });
}

void append_positions(const Heads<const float>& cache, const Heads<const float>& x,
                      const Heads<float>& result) {
  const int64_t heads = result.sizes[kHead];
  const int64_t features = result.sizes[kFeature];
  const auto copy = [=](const Heads<const float>& part, int64_t batch, int64_t head, float* target) {
    const int64_t positions = part.sizes[kPosition];
    const int64_t run = part.strides[kPosition] == features ? positions : 1;
    for (int64_t at = 0; at < positions; at += run) {
      std::memcpy(target + at * features, part.row(batch, head, at), run * features * sizeof(float));
    }
  };
  in_parallel(result.elements() / 2, [&](Share share) {
    const auto [begin, end] = share.of(result.sizes[kBatch] * heads);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / heads;
      const int64_t head = index % heads;
      copy(cache, batch, head, result.row(batch, head, 0));
      copy(x, batch, head, result.row(batch, head, cache.sizes[kPosition]));
    }
  });
}

}  // namespace turbo
