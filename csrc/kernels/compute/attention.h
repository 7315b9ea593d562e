// Attention in float32 for many queries, on packed keys and values.
#pragma once

#include <cmath>

#include "compute/attention_softmax.h"
#include "compute/reductions.h"
#include "kernels.h"

namespace turbo::JITQUANT_ISA {

// Keys and values are packed in tiles. A tile of keys is [head_dim, kKvTileWidth keys], and a tile of values
// is [key_count, kKvTileWidth features].
constexpr int kKvTileVectors = kSumVectors > 2 ? kSumVectors : 2;
constexpr int kKvTileWidth = kKvTileVectors * kLanes;
static_assert(kMaxAttentionTile % kKvTileWidth == 0);

JITQUANT_INLINE int lanes_before(int64_t end, int64_t pos) {
  return end - pos < kLanes ? static_cast<int>(end - pos) : kLanes;
}

template <int kDistance = 1>
JITQUANT_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (kDistance < kLanes) {
    const Ints is_later = (lane_indices() & kDistance) != 0;
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      if ((row & kDistance) == 0) {
        const Floats upper = rows[row];
        const Floats lower = rows[row + kDistance];
        rows[row] = is_later ? swap_lanes<kDistance>(lower) : upper;
        rows[row + kDistance] = is_later ? lower : swap_lanes<kDistance>(upper);
      }
    }
    transpose<2 * kDistance>(rows);
  }
}

// Transposes kLanes keys from `first` on into their tile, where they fill one vector of each row.
JITQUANT_INLINE void pack_key_vector(const AttentionParams& params, int64_t first, AbsMax& absmax) {
  const MatrixView<float> keys = params.keys;
  const int64_t last = params.key_count - 1;
  float* const packed =
      params.packed_keys + first / kKvTileWidth * kKvTileWidth * params.head_dim + first % kKvTileWidth;
  for_each_vector(params.head_dim, [&](int64_t feature, int count) {
    Floats square[kLanes];
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      // The last key is repeated as padding. Any finite key would do, because the padding is masked.
      const float* src = keys.data + (first + row < last ? first + row : last) * keys.row_stride;
      square[row] = load_strided(src, keys.column_stride, feature, count);
      absmax.update(square[row]);
    }
    transpose(square);
    JITQUANT_UNROLL for (int index = 0; index < kLanes; ++index) {
      if (index < count) {
        store(packed + (feature + index) * kKvTileWidth, square[index]);
      }
    }
  });
}

JITQUANT_KERNEL float pack_kv(const AttentionParams& params) {
  AbsMax key;
  for (int64_t first = 0; first < round_up(params.key_count, kKvTileWidth); first += kLanes) {
    pack_key_vector(params, first, key);
  }
  AbsMax value;
  const int64_t depth = params.key_count;
  const int64_t value_dim = params.value_dim;
  for (int64_t row = 0; row < depth; ++row) {
    float* const packed = params.packed_values + row * kKvTileWidth;
    const auto write = [&](int64_t pos, Floats chunk, int /*count*/) {
      const int64_t column = pos & (kKvTileWidth - 1);
      value.update(chunk);
      store(packed + (pos - column) * depth + column, chunk);
    };
    read_row(params.values, row, value_dim, write);
    for (int64_t pos = round_up(value_dim, kLanes); pos % kKvTileWidth != 0; pos += kLanes) {
      write(pos, Floats{}, kLanes);
    }
  }
  // The weighted sum of the values is normalized only at the end, and must not overflow before that.
  return value.value() < 1e30F && key.value() < INFINITY ? key.value() : INFINITY;
}

// Multiplies kRows rows by one packed tile, and calls `consume(row, column, acc)` for each vector of the
// product.
template <int kRows, class Consume>
JITQUANT_INLINE void sgemm_microkernel(const float* rows, int64_t row_stride, const float* tile,
                                       int64_t depth, Consume consume) {
  Floats acc[kRows][kKvTileVectors] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, tile += kKvTileWidth) {
    JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats x = splat(rows[row * row_stride + k]);
      JITQUANT_UNROLL for (int part = 0; part < kKvTileVectors; ++part) {
        acc[row][part] = fmadd(x, load<Floats>(tile + int64_t{part} * kLanes), acc[row][part]);
      }
    }
  }
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    JITQUANT_UNROLL for (int part = 0; part < kKvTileVectors; ++part) {
      consume(row, part * kLanes, acc[row][part]);
    }
  }
}

// Returns how many leading keys can have a nonzero softmax weight, given the additive masks and a bound on
// the magnitude of the unmasked scores. The keys after those are skipped.
inline int64_t count_relevant_keys(const float* biases, int rows, int64_t length, float bound) {
  Ints ends{};
  for (int row = 0; row < rows; ++row, biases += length) {
    const float highest = row_max(biases, length);
    // The last term allows for the rounding of a score that is added to a large bias.
    const float threshold = highest - (2 * bound + kSoftmaxCutoff + 1) - std::fabs(highest) / 1024;
    for (int pos = 0; pos < length; pos += kLanes) {
      const Ints end = (load<Floats>(biases + pos) > threshold) & (Ints{} + pos + kLanes);
      ends = end > ends ? end : ends;
    }
  }
  return static_cast<int64_t>(horizontal_max(to_floats(ends)));
}

template <int kRows>
JITQUANT_KERNEL bool attend_query_block(const AttentionParams& params, int64_t first, float key_absmax) {
  if constexpr (kRows > 1) {
    if (params.query_count - first < kRows) {
      return attend_query_block<kRows - 1>(params, first, key_absmax);
    }
  }
  const int64_t head_dim = params.head_dim;
  const int64_t visible = visible_key_count(params, first + kRows - 1);
  const int64_t row_stride = round_up(visible, kKvTileWidth);
  float* const queries = params.query_block;
  float* const scores = params.scores;
  AbsMax query;
  Floats bias_total{};
  for (int row = 0; row < kRows; ++row) {
    read_row(params.queries, first + row, head_dim, [&](int64_t pos, Floats chunk, int /*count*/) {
      query.update(chunk);
      store(queries + row * head_dim + pos, chunk);
    });
    write_additive_mask(params, first + row, row_stride, scores + row * row_stride, bias_total);
  }
  const float max_dot = static_cast<float>(head_dim) * query.value() * key_absmax;
  const float bound = max_dot * std::fabs(params.scale);
  const bool is_finite = max_dot < 1e30F && bound < 1e30F && horizontal_sum(bias_total) < INFINITY;
  if (!is_finite) {
    return false;
  }

  const int64_t needed = has_masks(params) ? count_relevant_keys(scores, kRows, row_stride, bound) : visible;
  const int64_t length = round_up(needed, kKvTileWidth);
  const Floats scale = splat(params.scale);
  for (int64_t key = 0; key < length; key += kKvTileWidth) {
    const auto add_to_bias = [=](int row, int column, Floats acc) {
      float* dst = scores + row * row_stride + key + column;
      store(dst, acc * scale + load<Floats>(dst));
    };
    sgemm_microkernel<kRows>(queries, head_dim, params.packed_keys + key * head_dim, head_dim, add_to_bias);
  }
  float inverse_sums[kRows];
  if (!softmax_rows(params, row_stride, length, inverse_sums)) {
    return false;
  }
  const int64_t output_stride = params.output_stride;
  for (int64_t feature = 0; feature < params.value_dim; feature += kKvTileWidth) {
    float* const output = params.output + first * output_stride + feature;
    const int64_t columns = params.value_dim - feature;
    const auto write = [&](int row, int column, Floats acc) {
      if (column < columns) {
        store_floats(output + row * output_stride + column, acc * inverse_sums[row],
                     lanes_before(columns, column));
      }
    };
    const float* tile = params.packed_values + feature * params.key_count;
    sgemm_microkernel<kRows>(scores, row_stride, tile, needed < visible ? needed : visible, write);
  }
  return true;
}

inline bool attention_packed(const AttentionParams& params, float key_absmax) {
  for (int64_t first = 0; first < params.query_count; first += kQueryBlock) {
    if (!attend_query_block<kQueryBlock>(params, first, key_absmax)) {
      return false;
    }
  }
  return true;
}

}  // namespace turbo::JITQUANT_ISA
