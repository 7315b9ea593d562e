// Quantizes the operands of attention to 16 bits, with a scale for each query, key and value.
//
// Keys and values are packed in panels. A panel is a sequence of vectors, each of whose lanes holds two
// numbers that `dot2` multiplies at once. A panel of keys has a lane for each of kLanes keys, and a vector
// for each two features. A panel of values has a lane for each of kLanes features, and a vector for each two
// keys.
#pragma once

#include <utility>

#include "compute/attention.h"

namespace turbo::JITQUANT_ISA {

// Queries, keys and tiles of softmax weights are scaled to this Euclidean norm. Each of their elements then
// fits in 16 bits, and by the Cauchy-Schwarz inequality the dot product of any two fits in 32.
constexpr float kInt16Norm = 32000;
// Values are scaled to this largest magnitude. A feature's norm over a tile of keys is at most 16 times that.
constexpr float kInt16MaxValue = 4095;
static_assert(kInt16KeyTile <= 16 * 16 && (kInt16Norm + 16) * kInt16MaxValue * 16 < 0x1p31F);
// Scales are kept in this range, so that their squares and inverses are normal floats.
constexpr float kMinInt16Range = 0x1p-40F;
constexpr float kMaxInt16Range = 0x1p40F;

// Rounds `x * multiplier` to an integer, which is left in the low 16 bits of each lane.
JITQUANT_INLINE Words round_to_int16(Floats x, float multiplier) {
  return Words(fmadd(x, splat(multiplier), splat(0x1.8p23F)));
}

// Returns the low 16 bits of each lane of `first`, followed by those of `second`.
template <int... kLane>
JITQUANT_INLINE auto low_halves(Words first, Words second, std::integer_sequence<int, kLane...> /*lanes*/) {
  using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
#ifdef __clang__
  return __builtin_shufflevector(Shorts(first), Shorts(second), (2 * kLane)...);
#else
  return __builtin_shuffle(Shorts(first), Shorts(second), Shorts{(2 * kLane)...});
#endif
}

// This writes whole vectors, with zeros after the row's end.
JITQUANT_INLINE void store_int16_row(const float* x, int64_t length, float multiplier, int16_t* quantized) {
  const auto store_pair = [=](int64_t pos, Floats first, Floats second) {
    store(quantized + pos, low_halves(round_to_int16(first, multiplier), round_to_int16(second, multiplier),
                                      std::make_integer_sequence<int, 2 * kLanes>{}));
  };
  int64_t pos = 0;
  for (; pos + 2 * kLanes <= length; pos += 2 * kLanes) {
    store_pair(pos, load<Floats>(x + pos), load<Floats>(x + pos + kLanes));
  }
  if (const auto left = static_cast<int>(length - pos); left > kLanes) {
    store_pair(pos, load<Floats>(x + pos), load_floats(x + pos + kLanes, left - kLanes));
  } else if (left > 0) {
    store_pair(pos, load_floats(x + pos, left), Floats{});
  }
}

// kLanes consecutive rows of a matrix. Its last row stands in for those after it.
struct RowGroup {
  const float* rows[kLanes];

  JITQUANT_INLINE RowGroup(const MatrixView<float>& matrix, int64_t first, int64_t height) {
    const float* row = matrix.data + (first < height ? first : height - 1) * matrix.row_stride;
    JITQUANT_UNROLL for (int index = 0; index < kLanes; ++index) {
      rows[index] = row;
      row += first + index + 1 < height ? matrix.row_stride : 0;
    }
  }
};

// Quantizes queries or keys into rows of `int16_row_stride(features)` elements, and returns their norms.
JITQUANT_INLINE Floats quantize_by_norms(const RowGroup& group, int64_t features, int16_t* quantized) {
  auto squares = partial_sums_of_row<MultiSum<kLanes>>(features, [&](auto sums, int64_t pos, int count) {
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      const Floats x = load_floats(group.rows[row] + pos, count);
      sums.sums[row] = fmadd(x, x, sums.sums[row]);
    }
    return sums;
  });
  const Floats norms = maximum(splat(kMinInt16Range), square_root(sum_each(squares.sums)));
  float multipliers[kLanes];
  store(multipliers, kInt16Norm / norms);
  for (int row = 0; row < kLanes; ++row) {
    store_int16_row(group.rows[row], features, multipliers[row],
                    quantized + row * int16_row_stride(features));
  }
  return norms;
}

// Packs the panel of the keys from `first` on, and returns their norms.
JITQUANT_INLINE Floats pack_int16_keys(const AttentionParams& params, const Int16Attention& state,
                                       int64_t first) {
  const int64_t pairs = divide_up(params.head_dim, 2);
  const int64_t row_stride = int16_row_stride(params.head_dim);
  const Floats norms = quantize_by_norms({params.keys, first, params.key_count}, params.head_dim, state.rows);
  int32_t* const panel = state.keys + first * pairs;
  for_each_vector(pairs, [&](int64_t pair, int count) {
    Floats square[kLanes];
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      square[row] = load<Floats>(state.rows + row * row_stride + 2 * pair);
    }
    transpose(square);
    JITQUANT_UNROLL for (int index = 0; index < kLanes; ++index) {
      if (index < count) {
        store(panel + (pair + index) * kLanes, arrange_pairs(Ints(square[index])));
      }
    }
  });
  return norms;
}

// Packs kLanes values from `first` on, and returns the largest magnitude in each.
JITQUANT_INLINE Floats pack_int16_values(const AttentionParams& params, const Int16Attention& state,
                                         int64_t first) {
  const RowGroup group(params.values, first, params.key_count);
  Floats magnitudes[kLanes] = {};
  for_each_vector(params.value_dim, [&](int64_t pos, int count) {
    JITQUANT_UNROLL for (int row = 0; row < kLanes; ++row) {
      magnitudes[row] = AbsMax::larger(magnitudes[row], absolute(load_floats(group.rows[row] + pos, count)));
    }
  });
  const Floats ranges = AbsMax::larger(reduce_each(magnitudes, AbsMax::larger), splat(kMinInt16Range));
  float multipliers[kLanes];
  store(multipliers, kInt16MaxValue / ranges);
  const int64_t key_pairs = round_up(params.key_count, kInt16KeyStep) / 2;
  int32_t* const packed = state.values + first / 2 * kLanes;
  for_each_vector(params.value_dim, [&](int64_t pos, int count) {
    JITQUANT_UNROLL for (int row = 0; row < kLanes; row += 2) {
      const Words even = round_to_int16(load_floats(group.rows[row] + pos, count), multipliers[row]);
      const Words odd = round_to_int16(load_floats(group.rows[row + 1] + pos, count), multipliers[row + 1]);
      store(packed + pos * key_pairs + row / 2 * kLanes, arrange_pairs(Ints((even & 0xFFFF) | odd << 16)));
    }
  });
  return ranges;
}

JITQUANT_KERNEL float pack_kv_int16(const AttentionParams& given, const Int16Attention& given_state) {
  const AttentionParams params = given;
  const Int16Attention state = given_state;
  AbsMax norm;
  AbsMax range;
  for (int64_t first = 0; first < round_up(params.key_count, kInt16KeyStep); first += kLanes) {
    const Floats norms = pack_int16_keys(params, state, first);
    const Floats ranges = pack_int16_values(params, state, first);
    store(state.key_norms + first, norms);
    store(state.value_ranges + first, ranges);
    norm.update(norms);
    range.update(ranges);
  }
  return norm.value() < kMaxInt16Range && range.value() < kMaxInt16Range ? norm.value() : INFINITY;
}

}  // namespace turbo::JITQUANT_ISA
