#include "layers/shortlist.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <queue>

#include "layers/gemm_partition.h"
#include "layers/quantized_rows.h"

namespace turbo {

namespace {

// With more rows the GEMM is not bound by memory.
constexpr int64_t kMaxRows = 8;
// A weight is `16 * nibble - kNibbleOffset`, with an error that is uniform over 16 integers.
constexpr float kNibbleOffset = 120.5F;
constexpr float kErrorDeviation = 4.61F;
// By the sub-Gaussian bound, a sum of such errors passes this many deviations once in 65 million times.
constexpr float kDeviations = 6;

int64_t nibble_rows_per_block(const WeightShape& shape) { return divide_up(shape.inputs, 2 * kKR); }

// Returns what turns a row's dot products with 16 times the nibbles into upper bounds.
float bound_offset(const uint8_t* signed_row, int64_t features) {
  int32_t sum = 0;
  int32_t squares = 0;
  for (int64_t feature = 0; feature < features; ++feature) {
    const int level = (signed_row[feature] ^ kDynamicZeroPoint) - kDynamicZeroPoint;
    sum += level;
    squares += level * level;
  }
  return kDeviations * kErrorDeviation * std::sqrt(static_cast<float>(squares)) -
         kNibbleOffset * static_cast<float>(sum);
}

GemmParams gemm_of(const DynamicLinearLayer& layer, const MBlock& m_block, Range channels) {
  GemmParams gemm = make_gemm_params({1, kDynamicZeroPoint}, {{}, {layer.y, true, {}}, {}, true});
  gemm.nr_blocks = layer.weights.nr_blocks(0, channels);
  gemm.output_base = channels.begin;
  gemm.m_blocks = &m_block;
  gemm.m_block_count = 1;
  return gemm;
}

void write_bounds(const DynamicLinearLayer& layer, const uint8_t* nibbles) {
  const WeightShape& shape = layer.weights.shape();
  QuantizedRows rows(layer, layer.rows, true);
  MBlock m_block = rows.quantize(layer);
  float offsets[kMaxRows];
  for (int row = 0; row < m_block.rows; ++row) {
    offsets[row] = bound_offset(m_block.input_rows[row], shape.inputs);
  }
  m_block.group_sums = offsets;
  parallel_run_with_stealing(gemm_cycles(layer.rows, shape), shape.outputs / kMaxNTile, [&](Shard shard) {
    const Range channels = shard.range_of(shape.outputs, kMaxNTile);
    GemmParams gemm = gemm_of(layer, m_block, channels);
    gemm.nr_blocks.packed_rows_per_block = nibble_rows_per_block(shape);
    gemm.nr_blocks.packed_rows =
        reinterpret_cast<const int8_t*>(nibbles) + channels.begin * nibble_rows_per_block(shape) * kKR;
    kernels().gemm_high_nibbles(gemm);
  });
}

// This ignores NaN.
float highest(const float* values, int64_t count) {
  using Quad = float __attribute__((vector_size(4 * sizeof(float))));
  Quad most = Quad{} - INFINITY;
  int64_t index = 0;
  for (; index + 4 <= count; index += 4) {
    Quad quad;
    std::memcpy(&quad, values + index, sizeof quad);
    most = quad > most ? quad : most;
  }
  const auto larger = [](float a, float b) { return std::max(a, b); };
  return std::accumulate(values + index, values + count, std::max({most[0], most[1], most[2], most[3]}),
                         larger);
}

// Computes NR blocks exactly. A block is computed for all rows, as that takes no longer than for one.
class BlockFinisher {
 public:
  explicit BlockFinisher(const DynamicLinearLayer& layer)
      : layer_(layer),
        rows_(layer, layer.rows, false),
        m_block_(rows_.quantize(layer)),
        is_exact_(divide_up(layer.outputs(), kNR)) {}

  void finish_best(const float* y, const Shortlist& shortlist) {
    std::vector<std::pair<float, int32_t>> bounds(is_exact_.size());
    for (int32_t block = 0; block < static_cast<int32_t>(bounds.size()); ++block) {
      const Range channels = channels_of(block);
      bounds[block] = {highest(y + channels.begin, channels.size()), block};
    }
    // The highest blocks come first, so that most of the others then fall short.
    const int64_t leaders = std::min(shortlist.best, static_cast<int64_t>(bounds.size()));
    std::partial_sort(bounds.begin(), bounds.begin() + leaders, bounds.end(), std::greater<>());
    std::priority_queue<float, std::vector<float>, std::greater<>> best;
    const auto is_full = [&] { return static_cast<int64_t>(best.size()) == shortlist.best; };
    for (const auto& [bound, block] : bounds) {
      if (is_full() && bound < best.top()) {
        continue;
      }
      const Range channels = finish(block);
      for (int64_t output = channels.begin; output < channels.end; ++output) {
        if (shortlist.excluded[output] == 0 && y[output] > (is_full() ? best.top() : -INFINITY)) {
          if (is_full()) {
            best.pop();
          }
          best.push(y[output]);
        }
      }
    }
  }

 private:
  Range channels_of(int64_t block) const {
    return {block * kNR, std::min((block + 1) * kNR, layer_.outputs())};
  }

  Range finish(int64_t block) {
    if (!is_exact_[block]) {
      kernels().gemm_int8(gemm_of(layer_, m_block_, channels_of(block)));
      is_exact_[block] = true;
    }
    return channels_of(block);
  }

  const DynamicLinearLayer& layer_;
  QuantizedRows rows_;
  const MBlock m_block_;
  std::vector<bool> is_exact_;
};

}  // namespace

int64_t high_nibble_bytes(const WeightShape& shape) {
  return shape.padded_outputs() * nibble_rows_per_block(shape) * kKR;
}

void pack_high_nibbles(const PackedWeights& weights, uint8_t* nibbles) {
  const WeightShape& shape = weights.shape();
  const NrBlocks blocks = weights.nr_blocks(0, {0, shape.outputs});
  const auto* packed_row = reinterpret_cast<const uint8_t*>(blocks.packed_rows);
  for (int64_t block = 0; block < shape.padded_outputs() / kNR; ++block) {
    for (int64_t row = 0; row < blocks.packed_rows_per_block; row += 2, nibbles += kPackedRowBytes) {
      // A last row that has no partner meets inputs of zero in that half.
      const int64_t partner = row + 1 < blocks.packed_rows_per_block ? kPackedRowBytes : 0;
      for (int pos = 0; pos < kPackedRowBytes; ++pos) {
        nibbles[pos] = (packed_row[pos] >> 4 | (packed_row[partner + pos] & 0xF0)) ^ 0x88;
      }
      packed_row += kPackedRowBytes + partner;
    }
  }
}

void run_shortlisted_linear(const DynamicLinearLayer& layer, const Shortlist& shortlist) {
  if (layer.rows == 0 || layer.rows > kMaxRows) {
    return run_dynamic_linear(layer);
  }
  write_bounds(layer, shortlist.nibbles);
  BlockFinisher finisher(layer);
  for (int64_t row = 0; row < layer.rows; ++row) {
    finisher.finish_best(layer.y + row * layer.outputs(), shortlist);
  }
}

}  // namespace turbo
