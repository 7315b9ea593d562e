// Attention in float32: for many queries on packed keys and values, and for a few on a cache as it lies.
#pragma once

#include <cmath>

#include "compute/float_sums.h"
#include "compute/scores.h"
#include "kernels.h"

namespace turbo::JITQUANT_SET {

// A panel is kTileWidth keys, or features of the values, stored as one line for each step of the product.
constexpr int kLineVectors = kSumVectors > 2 ? kSumVectors : 2;
constexpr int kTileWidth = kLineVectors * kLanes;
static_assert(kWidestTile % kTileWidth == 0);

JITQUANT_INLINE int lanes_before(int64_t end, int64_t at) {
  return end - at < kLanes ? static_cast<int>(end - at) : kLanes;
}

template <int kDistance = 1>
JITQUANT_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (kDistance < kLanes) {
    const Ints is_later = (lane_numbers() & kDistance) != 0;
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      if ((row & kDistance) == 0) {
        const Floats upper = rows[row];
        const Floats lower = rows[row + kDistance];
        rows[row] = is_later ? exchange<kDistance>(lower) : upper;
        rows[row + kDistance] = is_later ? lower : exchange<kDistance>(upper);
      }
    }
    transpose<2 * kDistance>(rows);
  }
}

// Writes the features of kLanes keys from `first` on, as one vector of each line of their panel.
JITQUANT_INLINE void pack_some_keys(const Attention& task, int64_t first, Largest& largest) {
  const Matrix<float> keys = task.keys;
  const int64_t last = task.key_count - 1;
  float* const lines =
      task.packed_keys + first / kTileWidth * kTileWidth * task.features + first % kTileWidth;
  for_each_vector(task.features, [&](int64_t feature, int count) {
    Floats square[kLanes];
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      // Any finite key will do as padding, since its bias hides it.
      const float* source = keys.data + (first + row < last ? first + row : last) * keys.row_stride;
      square[row] = keys.column_stride == 1
                        ? load_floats(source + feature, count)
                        : gather(source + feature * keys.column_stride, keys.column_stride, count);
      largest.see(square[row]);
    }
    transpose(square);
    JITQUANT_UNROLL for (int line = 0; line < kLanes; ++line) {
      if (line < count) {
        store(lines + (feature + line) * kTileWidth, square[line]);
      }
    }
  });
}

JITQUANT_KERNEL float pack_keys(const Attention& task) {
  Largest key;
  for (int64_t first = 0; first < round_up(task.key_count, kTileWidth); first += kLanes) {
    pack_some_keys(task, first, key);
  }
  Largest value;
  const int64_t depth = task.key_count;
  const int64_t features = task.value_features;
  for (int64_t row = 0; row < depth; ++row) {
    float* const lines = task.packed_values + row * kTileWidth;
    const auto write = [&](int64_t at, Floats some, int /*count*/) {
      const int64_t column = at & (kTileWidth - 1);
      value.see(some);
      store(lines + (at - column) * depth + column, some);
    };
    read_row(task.values, row, features, write);
    for (int64_t at = round_up(features, kLanes); at % kTileWidth != 0; at += kLanes) {
      write(at, Floats{}, kLanes);
    }
  }
  // A sum of values is divided only at the end, and must not overflow before.
  return value.value() < 1e30F && key.value() < INFINITY ? key.value() : INFINITY;
}

// Calls `finish(row, column, sums)` for each vector of the product of kRows rows and one panel.
template <int kRows, class Finisher>
JITQUANT_INLINE void multiply_floats(const float* rows, int64_t pitch, const float* panel, int64_t depth,
                                     Finisher finish) {
  Floats sums[kRows][kLineVectors] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step, panel += kTileWidth) {
    JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats x = splat(rows[row * pitch + step]);
      JITQUANT_UNROLL for (int part = 0; part < kLineVectors; ++part) {
        sums[row][part] = multiply_add(x, load<Floats>(panel + int64_t{part} * kLanes), sums[row][part]);
      }
    }
  }
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
    JITQUANT_UNROLL for (int part = 0; part < kLineVectors; ++part) {
      finish(row, part * kLanes, sums[row][part]);
    }
  }
}

// How many leading keys may have a share, given rows of biases and a bound on the scores without them.
inline int64_t keys_that_matter(const float* biases, int rows, int64_t length, float bound) {
  Ints ends{};
  for (int row = 0; row < rows; ++row, biases += length) {
    const float top = highest_of(biases, length);
    // The last term covers the rounding of a score beside a large bias.
    const float least = top - (2 * bound + kNegligible + 1) - std::fabs(top) / 1024;
    for (int at = 0; at < length; at += kLanes) {
      const Ints end = (load<Floats>(biases + at) > least) & (Ints{} + at + kLanes);
      ends = end > ends ? end : ends;
    }
  }
  return static_cast<int64_t>(greatest_lane(to_floats(ends)));
}

template <int kRows>
JITQUANT_KERNEL bool attend_block(const Attention& task, int64_t first, float largest_key) {
  if constexpr (kRows > 1) {
    if (task.query_count - first < kRows) {
      return attend_block<kRows - 1>(task, first, largest_key);
    }
  }
  const int64_t features = task.features;
  const int64_t seen = keys_seen_by(task, first + kRows - 1);
  const int64_t pitch = round_up(seen, kTileWidth);
  float* const queries = task.block_of_queries;
  float* const scores = task.scores;
  Largest query;
  Floats bias_total{};
  for (int row = 0; row < kRows; ++row) {
    read_row(task.queries, first + row, features, [&](int64_t at, Floats some, int /*count*/) {
      query.see(some);
      store(queries + row * features + at, some);
    });
    write_biases(task, first + row, pitch, scores + row * pitch, bias_total);
  }
  const float largest_product = static_cast<float>(features) * query.value() * largest_key;
  const float bound = largest_product * std::fabs(task.scale);
  const bool is_finite = largest_product < 1e30F && bound < 1e30F && add_lanes(bias_total) < INFINITY;
  if (!is_finite) {
    return false;
  }

  const int64_t needed = has_masks(task) ? keys_that_matter(scores, kRows, pitch, bound) : seen;
  const int64_t length = round_up(needed, kTileWidth);
  const Floats scale = splat(task.scale);
  for (int64_t key = 0; key < length; key += kTileWidth) {
    const auto add_to_bias = [=](int row, int column, Floats sums) {
      float* target = scores + row * pitch + key + column;
      store(target, sums * scale + load<Floats>(target));
    };
    multiply_floats<kRows>(queries, features, task.packed_keys + key * features, features, add_to_bias);
  }
  float gains[kRows];
  if (!to_shares(task, pitch, length, gains)) {
    return false;
  }
  const int64_t result_pitch = task.result_pitch;
  for (int64_t feature = 0; feature < task.value_features; feature += kTileWidth) {
    float* const result = task.result + first * result_pitch + feature;
    const int64_t columns = task.value_features - feature;
    const auto write = [&](int row, int column, Floats sums) {
      if (column < columns) {
        store_floats(result + row * result_pitch + column, sums * gains[row], lanes_before(columns, column));
      }
    };
    const float* panel = task.packed_values + feature * task.key_count;
    multiply_floats<kRows>(scores, pitch, panel, needed < seen ? needed : seen, write);
  }
  return true;
}

inline bool attend(const Attention& task, float largest_key) {
  for (int64_t first = 0; first < task.query_count; first += kQueryBlock) {
    if (!attend_block<kQueryBlock>(task, first, largest_key)) {
      return false;
    }
  }
  return true;
}

// Writes kVectors vectors of the sum of `shares[key] * gain * values[key]`. The last has `count` lanes.
template <int kVectors>
JITQUANT_INLINE void mix_values(const Attention& task, int64_t feature, int count, float gain, float* result,
                                Largest& written) {
  Floats sums[kVectors] = {};
  const float* values = task.values.data + feature;
  for (int64_t key = 0; key < task.key_count; ++key) {
    const Floats share = splat(task.scores[key]);
    const float* row = values + key * task.values.row_stride;
    JITQUANT_UNROLL for (int part = 0; part < kVectors; ++part) {
      sums[part] = multiply_add(share, load_floats(row + int64_t{part} * kLanes, count), sums[part]);
    }
  }
  JITQUANT_UNROLL for (int part = 0; part < kVectors; ++part) {
    written.see(sums[part]);
    store_floats(result + feature + int64_t{part} * kLanes, sums[part] * gain, count);
  }
}

// Adds one query's scaled products to its biases. Gives zero, unless one of them is NaN or infinite.
JITQUANT_INLINE float add_products(const Attention& task, int64_t query) {
  constexpr int kKeys = 4;
  const float* features = task.queries.data + query * task.queries.row_stride;
  const int64_t last = task.key_count - 1;
  float nothing = 0;
  for (int64_t first = 0; first <= last; first += kKeys) {
    const float* keys[kKeys];
    JITQUANT_UNROLL for (int key = 0; key < kKeys; ++key) {
      keys[key] = task.keys.data + (first + key < last ? first + key : last) * task.keys.row_stride;
    }
    const auto add = [&](Several<kKeys> products, int64_t at, int count) {
      const Floats some = load_floats(features + at, count);
      JITQUANT_UNROLL for (int key = 0; key < kKeys; ++key) {
        products.sums[key] = multiply_add(some, load_floats(keys[key] + at, count), products.sums[key]);
      }
      return products;
    };
    const auto products = sums_along<Several<kKeys>>(task.features, add);
    JITQUANT_UNROLL for (int key = 0; key < kKeys; ++key) {
      const float score = add_lanes(products.sums[key]) * task.scale;
      nothing += score * 0;
      task.scores[first + key] += score;
    }
  }
  return nothing;
}

JITQUANT_KERNEL bool attend_directly(const Attention& given) {
  constexpr int kWide = kLanes == 16 ? 4 : 8;
  const Attention task = given;
  const int64_t length = round_up(task.key_count, kPartialSums);
  Largest values;
  Floats bias_total{};
  float nothing = 0;
  for (int64_t query = 0; query < task.query_count; ++query) {
    write_biases(task, query, length, task.scores, bias_total);
    nothing += add_products(task, query);
    float gains[1];
    if (!to_shares(task, length, length, gains)) {
      return false;
    }
    const float gain = gains[0];
    float* result = task.result + query * task.result_pitch;
    int64_t feature = 0;
    for (; feature + int64_t{kWide} * kLanes <= task.value_features; feature += int64_t{kWide} * kLanes) {
      mix_values<kWide>(task, feature, kLanes, gain, result, values);
    }
    for (; feature + int64_t{2} * kLanes <= task.value_features; feature += int64_t{2} * kLanes) {
      mix_values<2>(task, feature, kLanes, gain, result, values);
    }
    for (; feature < task.value_features; feature += kLanes) {
      mix_values<1>(task, feature, lanes_before(task.value_features, feature), gain, result, values);
    }
  }
  return nothing == 0 && values.value() < INFINITY && add_lanes(bias_total) < INFINITY;
}

}  // namespace turbo::JITQUANT_SET
