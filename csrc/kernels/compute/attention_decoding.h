// Attention in float32 for a few queries, as in decoding. It reads a KV cache in place, in floats or float16.
// A query's result does not depend on the other queries, nor on masked keys at the end.
#pragma once

#include "compute/attention_softmax.h"
#include "compute/gemm.h"

namespace turbo::JITQUANT_ISA {

// A cache is read once from memory, in runs that are too short for the hardware prefetcher to get ahead.
template <class Element>
JITQUANT_INLINE void prefetch_ahead(const Element* row, int64_t features) {
  constexpr int kDistance = 4096;
  for (int64_t offset = 0; offset < features * int64_t{sizeof(Element)}; offset += kCacheLine) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(row) + kDistance + offset;
    __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
  }
}

// Adds the scaled dot products to each query's additive mask. Returns zeros if all are finite.
template <int kRows, class Element>
JITQUANT_KERNEL Floats add_query_key_scores(const DecodingParams& decoding, int64_t length) {
  const AttentionParams& shared = *decoding.queries;
  const float* queries[kRows];
  JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) { queries[row] = decoding.queries[row].queries.data; }
  const auto* keys = static_cast<const Element*>(decoding.keys.data);
  const int64_t key_stride = decoding.keys.row_stride;
  const int64_t head_dim = shared.head_dim;
  const int64_t last = shared.key_count - 1;
  Floats nan_check{};
  for (int64_t first = 0; first <= last; first += kLanes) {
    Floats by_key[kRows][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Element* key = keys + (first + lane < last ? first + lane : last) * key_stride;
      prefetch_ahead(key, head_dim);
      const auto add = [&](MultiSum<kRows> products, int64_t pos, int count) {
        const Floats chunk = load_floats(key + pos, count);
        JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
          products.sums[row] = fmadd(load_floats(queries[row] + pos, count), chunk, products.sums[row]);
        }
        return products;
      };
      const auto products = partial_sums_of_row<MultiSum<kRows>>(head_dim, add);
      JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) { by_key[row][lane] = products.sums[row]; }
    }
    for (int row = 0; row < kRows; ++row) {
      const Floats scores = sum_each(by_key[row]) * shared.scale;
      float* const dst = shared.scores + row * length + first;
      nan_check += scores * 0;
      store(dst, load<Floats>(dst) + scores);
    }
  }
  return nan_check;
}

// Writes kVectors vectors of each query's softmax-weighted sum of the values, with `count` lanes in each.
template <int kVectors, class Element, int kRows>
JITQUANT_INLINE void weighted_sum_values(const DecodingParams& decoding, int64_t length, int64_t feature,
                                         int count, const float (&inverse_sums)[kRows], AbsMax& absmax) {
  const float* const weights = decoding.queries->scores;
  const int64_t key_count = decoding.queries->key_count;
  const int64_t stride = decoding.values.row_stride;
  const Element* values = static_cast<const Element*>(decoding.values.data) + feature;
  Floats acc[kRows][kVectors] = {};
  for (int64_t key = 0; key < key_count; ++key) {
    prefetch_ahead(values + key * stride, kVectors * kLanes);
    JITQUANT_UNROLL for (int part = 0; part < kVectors; ++part) {
      const Floats value = load_floats(values + key * stride + part * kLanes, count);
      JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
        acc[row][part] = fmadd(splat(weights[row * length + key]), value, acc[row][part]);
      }
    }
  }
  for_each_in_tile<kRows, kVectors>([&](int row, int part) {
    absmax.update(acc[row][part]);
    store_floats(decoding.queries[row].output + feature + part * kLanes, acc[row][part] * inverse_sums[row],
                 count);
  });
}

template <int kRows, class Element>
JITQUANT_KERNEL bool attend_in_place(const DecodingParams& decoding) {
  // The accumulators and the weights must fit in the registers.
  constexpr int kWideVectors = kLanes == 16 ? 4 : 8 / (kRows == 3 ? 4 : kRows);
  const AttentionParams& shared = *decoding.queries;
  const int64_t length = round_up(shared.key_count, kPartialSums);
  Floats bias_total{};
  for (int row = 0; row < kRows; ++row) {
    write_additive_mask(decoding.queries[row], 0, length, shared.scores + row * length, bias_total);
  }
  const Floats nan_check = add_query_key_scores<kRows, Element>(decoding, length);
  float inverse_sums[kRows];
  if (!softmax_rows(shared, length, length, inverse_sums)) {
    return false;
  }
  AbsMax values;
  int64_t feature = 0;
  for (; feature + kWideVectors * kLanes <= shared.value_dim; feature += kWideVectors * kLanes) {
    weighted_sum_values<kWideVectors, Element>(decoding, length, feature, kLanes, inverse_sums, values);
  }
  for_each_vector(shared.value_dim - feature, [&](int64_t later, int count) {
    weighted_sum_values<1, Element>(decoding, length, feature + later, count, inverse_sums, values);
  });
  return horizontal_sum(nan_check) == 0 && values.value() < INFINITY && horizontal_sum(bias_total) < INFINITY;
}

inline bool attention_unpacked(const DecodingParams& decoding) {
  bool succeeded = false;
  dispatch_constant<kMaxDecodingQueries>(decoding.count, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    succeeded = decoding.is_float16 ? attend_in_place<kRows, uint16_t>(decoding)
                                    : attend_in_place<kRows, float>(decoding);
  });
  return succeeded;
}

JITQUANT_KERNEL bool to_float16(const float* x, int64_t count, uint16_t* y) {
  constexpr float kLargest = 65504;
  AbsMax absmax;
  for_each_vector(count, [&](int64_t pos, int lanes) {
    const Floats values = load_floats(x + pos, lanes);
    absmax.update(values);
    store_floats(y + pos, values, lanes);
  });
  return absmax.value() <= kLargest;
}

JITQUANT_KERNEL void from_float16(const uint16_t* x, int64_t count, float* y) {
  for_each_vector(count,
                  [&](int64_t pos, int lanes) { store_floats(y + pos, load_floats(x + pos, lanes), lanes); });
}

}  // namespace turbo::JITQUANT_ISA
