// Attention with 16-bit operands, whose products take half the time of those of floats.
//
// Nothing that is computed for a query depends on another query or on a masked key. Sums of integers are
// exact, and sums of floats follow the keys' positions, so the keys that a block skips change no bit.
#pragma once

#include "compute/attention_int16_operands.h"
#include "compute/attention_spans.h"
#include "compute/gemm.h"

namespace turbo::JITQUANT_ISA {

// A score this far below its row's maximum gets a softmax weight of zero.
constexpr float kInt16Cutoff = 28;
// A score is at most `scale * norm(query) * norm(key)`, and its standard error is 1.3e-5 times that bound. A
// query is declined if a key that counts has a bound above this.
constexpr float kMaxScoreBound = 512;
static_assert(2 * kMaxScoreBound + 2 * kInt16Cutoff < kMaskedBias);

// A register tile has this many queries, or twice as many if it is narrow.
constexpr int kInt16Rows = kBatchVectors;
static_assert(kInt16QueryBlock % kInt16Rows == 0 && kInt16QueryBlock % kLanes == 0);
static_assert(kInt16KeyStep == kPartialSums);

// Rows of `2 * pairs` elements, and the panels that they are multiplied by.
struct Int16Operands {
  const int16_t* rows;
  int64_t row_stride;
  const int32_t* panels;
  int64_t panel_stride;
  int64_t pairs;
};

// Multiplies the kRows rows from `first` on by kVectors panels, and calls `consume(row, products)` for each.
template <int kRows, int kVectors, class Consume>
JITQUANT_INLINE void int16_microkernel(const Int16Operands& operands, int first, Consume consume) {
  Ints acc[kRows][kVectors] = {};
  const int16_t* rows = operands.rows + first * operands.row_stride;
  const int32_t* panels = operands.panels;
  const int16_t* const end = rows + 2 * operands.pairs;
  do {
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      acc[row][vector] = dot2(acc[row][vector], splat_k_group(rows + row * operands.row_stride),
                              load<Ints>(panels + vector * operands.panel_stride));
    });
    rows += 2;
    panels += kLanes;
  } while (rows != end);
  Floats products[kRows][kVectors];
  for_each_in_tile<kRows, kVectors>(
      [&](int row, int vector) { products[row][vector] = to_floats(acc[row][vector]); });
  // Otherwise GCC moves the conversions into the caller's branches, and copies every accumulator in the loop.
  asm("" : : "m"(products));
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) { consume(first + row, products[row]); }
}

// Runs the microkernel on `rows` rows, rounded up to a multiple of kInt16Rows.
template <int kVectors, class Consume>
JITQUANT_INLINE void multiply_int16(const Int16Operands operands, int rows, Consume consume) {
  int first = 0;
  if constexpr (2 * kVectors <= kNTileVectors) {
    for (; first + kInt16Rows < rows; first += 2 * kInt16Rows) {
      int16_microkernel<2 * kInt16Rows, kVectors>(operands, first, consume);
    }
  }
  for (; first < rows; first += kInt16Rows) {
    int16_microkernel<kInt16Rows, kVectors>(operands, first, consume);
  }
}

// Calls `visit(pos, vectors)` for register tiles that cover a range. A tile of one vector is slow, so the
// last two tiles split the rest evenly.
template <class Visit>
JITQUANT_INLINE void for_each_column_tile(int64_t begin, int64_t end, Visit visit) {
  while (begin < end) {
    const int64_t left = divide_up(end - begin, kLanes);
    const int64_t vectors = left == kNTileVectors + 1 ? (left + 1) / 2 : left;
    dispatch_constant<kNTileVectors>(vectors, [&](auto constant) {
      visit(begin, constant);
      begin += decltype(constant)::value * kLanes;
    });
  }
}

// Attention for up to kInt16QueryBlock queries. The arrays have an element for each.
class Int16QueryBlock {
 public:
  Int16QueryBlock(const AttentionParams& params, const Int16Attention& state, int64_t first)
      : params_(params),
        state_(state),
        first_(first),
        rows_(static_cast<int>(params.query_count - first < kInt16QueryBlock ? params.query_count - first
                                                                             : kInt16QueryBlock)),
        padded_keys_(round_up(params.key_count, kInt16KeyStep)),
        score_stride_(int16_score_stride(params.key_count)) {}

  JITQUANT_INLINE void run(float max_key_norm, bool* is_declined) {
    const bool is_bounded = quantize_queries() * max_key_norm <= kMaxScoreBound;
    choose_keys(is_bounded);
    compute_scores();
    int declined = 0;
    for (int row = 0; row < rows_; ++row) {
      const bool is_in_range = highest_[row] > params_.min_row_max && highest_[row] < INFINITY;
      is_declined[row] = !is_in_range || !(is_bounded || is_accurate(row));
      declined += is_declined[row] ? 1 : 0;
    }
    if (declined == rows_) {
      return;
    }
    for (int64_t begin = begin_; begin < end_;) {
      const int64_t tile_end = round_up(begin + 1, kInt16KeyTile);
      const int64_t end = tile_end < end_ ? tile_end : end_;
      compute_weights(begin, round_up(end, kInt16KeyStep));
      add_values(begin, end);
      begin = end;
    }
    for (int row = 0; row < rows_; ++row) {
      // NaN in a bias shows here.
      is_declined[row] |= !(totals_[row] < INFINITY);
      if (totals_[row] == 1) {
        copy_only_value(row);
      }
    }
  }

 private:
  float* scores(int row) const { return params_.scores + row * score_stride_; }
  float* output(int row) const { return params_.output + (first_ + row) * params_.output_stride; }

  // Returns the largest magnitude among the queries' gains.
  JITQUANT_KERNEL float quantize_queries() {
    AbsMax largest;
    for (int row = 0; row < rows_; row += kLanes) {
      const Floats norms =
          quantize_by_norms({params_.queries, first_ + row, params_.query_count}, params_.head_dim,
                            state_.rows + row * int16_row_stride(params_.head_dim));
      store(gains_ + row, norms * params_.scale);
      largest.update(norms * params_.scale);
    }
    return largest.value();
  }

  // Sets the range of keys and each query's biases. Only a small score is sure not to outweigh a mask.
  JITQUANT_KERNEL void choose_keys(bool is_bounded) {
    int64_t begin = params_.key_count - 1;
    int64_t end = 0;
    for (int row = 0; row < rows_; ++row) {
      const KeySpan span =
          is_bounded ? state_.spans[first_ + row] : KeySpan{0, static_cast<int>(params_.key_count), false};
      begin = span.begin < begin ? span.begin : begin;
      end = span.end > end ? span.end : end;
      if (span.is_prefix) {
        biases_[row] = state_.prefix_masks + padded_keys_ - span.end;
      } else {
        Floats unused{};
        write_additive_mask(params_, first_ + row, padded_keys_, scores(row), unused);
        biases_[row] = scores(row);
      }
    }
    for (int row = rows_; row % kInt16Rows != 0; ++row) {
      biases_[row] = state_.prefix_masks;
    }
    begin_ = begin / kInt16KeyStep * kInt16KeyStep;
    end_ = end;
  }

  JITQUANT_KERNEL void compute_scores() {
    const int64_t pairs = divide_up(params_.head_dim, 2);
    const int64_t query_stride = int16_row_stride(params_.head_dim);
    const int64_t score_stride = score_stride_;
    Floats maxima[kInt16QueryBlock];
    JITQUANT_UNROLL for (Floats& each : maxima) { each = splat(-INFINITY); }
    for_each_column_tile(begin_, round_up(end_, kInt16KeyStep), [&](int64_t key, auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      Floats key_scales[kVectors];
      JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        key_scales[vector] =
            load<Floats>(state_.key_norms + key + vector * kLanes) * (1 / (kInt16Norm * kInt16Norm));
      }
      float* const tile = params_.scores + key;
      const auto write = [&](int row, const Floats(&products)[kVectors]) {
        const Floats gain = splat(gains_[row]);
        const float* const biases = biases_[row] + key;
        Floats highest = maxima[row];
        JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          const Floats score =
              fmadd(products[vector] * key_scales[vector], gain, load<Floats>(biases + vector * kLanes));
          store(tile + row * score_stride + vector * kLanes, score);
          highest = maximum(highest, score);
        }
        maxima[row] = highest;
      };
      multiply_int16<kVectors>({state_.rows, query_stride, state_.keys + key * pairs, pairs * kLanes, pairs},
                               rows_, write);
    });
    for (int row = 0; row < rows_; row += kLanes) {
      store(highest_ + row, reduce_each(maxima + row, [](Floats a, Floats b) { return maximum(a, b); }));
    }
  }

  // Returns whether every key that may get a softmax weight has an accurate score.
  JITQUANT_KERNEL bool is_accurate(int row) const {
    const float gain = std::fabs(gains_[row]);
    AbsMax largest;
    for (int64_t key = 0; key < padded_keys_; key += kLanes) {
      const Floats bounds = load<Floats>(state_.key_norms + key) * gain;
      const Floats at_most = load<Floats>(scores(row) + key) + bounds * 0x1p-8F;
      largest.update(at_most < highest_[row] - kInt16Cutoff ? Floats{} : bounds);
    }
    return largest.value() <= kMaxScoreBound;
  }

  // Replaces a tile of scores by their softmax weights times the ranges of their values, and quantizes those.
  JITQUANT_KERNEL void compute_weights(int64_t begin, int64_t end) {
    Floats sums[kInt16QueryBlock];
    Floats squares[kInt16QueryBlock];
    int row = 0;
    for (; row < rows_; row += kInt16Rows) {
      exponentiate(row, begin, end, sums + row, squares + row);
    }
    for (; row % kLanes != 0; ++row) {
      sums[row] = squares[row] = splat(1);
    }
    float multipliers[kInt16QueryBlock];
    for (row = 0; row < rows_; row += kLanes) {
      const Floats norms = square_root(sum_each(squares + row));
      const Floats totals = load<Floats>(totals_ + row) + sum_each(sums + row);
      store(multipliers + row, kInt16Norm / norms);
      store(weight_scales_ + row, norms * (1 / (kInt16Norm * kInt16MaxValue)));
      store(totals_ + row, totals);
      store(output_scales_ + row, end >= end_ ? 1 / totals : splat(1));
    }
    for (row = 0; row < rows_; ++row) {
      store_int16_row(scores(row) + begin, end - begin, multipliers[row], state_.rows + row * kInt16KeyTile);
    }
  }

  // Does kInt16Rows rows, and gives the partial sums of their weights and of the squares of what it stores.
  JITQUANT_INLINE void exponentiate(int first, int64_t begin, int64_t end, Floats* sums, Floats* squares) {
    float* const tile = scores(first);
    const int64_t stride = score_stride_;
    const float* const value_ranges = state_.value_ranges;
    float highest[kInt16Rows];
    std::memcpy(highest, highest_ + first, sizeof highest);
    using Sums = MultiSum<2 * kInt16Rows>;
    const auto total = partial_sums_in_turn<Sums>(begin, end, [&](Sums partial, int64_t key) {
      VectorBatch<true> shifted;
      JITQUANT_UNROLL for (int row = 0; row < kInt16Rows; ++row) {
        shifted.vectors[row] = load<Floats>(tile + row * stride + key) - highest[row];
      }
      const VectorBatch<true> powers = exp2_in_range(scaled(shifted, kLog2E));
      const auto ranges = load<Floats>(value_ranges + key);
      JITQUANT_UNROLL for (int row = 0; row < kInt16Rows; ++row) {
        const Floats weights = shifted.vectors[row] <= -kInt16Cutoff ? Floats{} : powers.vectors[row];
        const Floats products = weights * ranges;
        store(tile + row * stride + key, products);
        partial.sums[row] += weights;
        partial.sums[kInt16Rows + row] = fmadd(products, products, partial.sums[kInt16Rows + row]);
      }
      return partial;
    });
    JITQUANT_UNROLL for (int row = 0; row < kInt16Rows; ++row) {
      sums[row] = total.sums[row];
      // A tile may have no weight at all. This also covers squares that underflow.
      squares[row] = maximum(splat(0x1p-120F), total.sums[kInt16Rows + row]);
    }
  }

  // Adds a tile's weighted values to the output. After the last tile, it divides by the sum of the weights.
  JITQUANT_KERNEL void add_values(int64_t begin, int64_t end) {
    const int64_t key_pairs = padded_keys_ / 2;
    const int64_t features = params_.value_dim;
    const int64_t output_stride = params_.output_stride;
    const bool is_first = begin == begin_;
    const int rows = rows_;
    for_each_column_tile(0, features, [&](int64_t feature, auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      const int last_count = lanes_before(features, feature + (kVectors - 1) * kLanes);
      const int32_t* const panels = state_.values + feature * key_pairs + begin / 2 * kLanes;
      float* const tile = output(0) + feature;
      const auto write = [&](int row, const Floats(&products)[kVectors]) {
        if (row >= rows) {
          return;
        }
        const Floats weight_scale = splat(weight_scales_[row]);
        const Floats output_scale = splat(output_scales_[row]);
        JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          float* const dst = tile + row * output_stride + vector * kLanes;
          const int count = vector == kVectors - 1 ? last_count : kLanes;
          const Floats before = is_first ? Floats{} : load_floats(dst, count);
          store_floats(dst, fmadd(products[vector], weight_scale, before) * output_scale, count);
        }
      };
      multiply_int16<kVectors>(
          {state_.rows, kInt16KeyTile, panels, key_pairs * kLanes, divide_up(end - begin, 2)}, rows, write);
    });
  }

  // A query that attends to one key gets that key's value exactly, as it does from the float kernels. A
  // sequence of one token runs on those if it is alone, and on this one if it is padded.
  JITQUANT_KERNEL void copy_only_value(int row) const {
    int64_t only = -1;
    for (int64_t key = begin_; key < end_; ++key) {
      if (scores(row)[key] != 0) {
        if (only >= 0) {
          return;
        }
        only = key;
      }
    }
    const float* const value = params_.values.data + only * params_.values.row_stride;
    for_each_vector(params_.value_dim, [&](int64_t pos, int count) {
      // Those kernels add the value to zero, which turns -0 into 0.
      store_floats(output(row) + pos, load_floats(value + pos, count) + Floats{}, count);
    });
  }

  const AttentionParams& params_;
  const Int16Attention& state_;
  const int64_t first_;
  const int rows_;
  const int64_t padded_keys_;
  const int64_t score_stride_;
  // Only the keys in this range are computed. It starts at a multiple of kInt16KeyStep.
  int64_t begin_ = 0;
  int64_t end_ = 0;
  const float* biases_[kInt16QueryBlock];
  // A gain is a query's norm times the scale of the scores.
  float gains_[kInt16QueryBlock];
  float highest_[kInt16QueryBlock];
  float totals_[kInt16QueryBlock] = {};
  float weight_scales_[kInt16QueryBlock];
  float output_scales_[kInt16QueryBlock];
};

inline void attention_int16(const AttentionParams& params, const Int16Attention& state, float max_key_norm,
                            bool* is_declined) {
  for (int64_t first = 0; first < params.query_count; first += kInt16QueryBlock) {
    Int16QueryBlock(params, state, first).run(max_key_norm, is_declined + first);
  }
}

}  // namespace turbo::JITQUANT_ISA
