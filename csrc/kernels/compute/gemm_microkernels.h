// The GEMM microkernels, which accumulate one register tile of kRows rows by kVectors vectors of channels.
//
// Each has `compute(n_tile, m_block, first_row, values)`, which writes the accumulators to `values` as
// floats.
#pragma once

#include <type_traits>

#include "compute/epilogue.h"

namespace turbo::JITQUANT_ISA {

JITQUANT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

// An N tile of several NR blocks is prefetched from two places at once. With few rows, one cache line for
// each K group would fall behind.
constexpr int kPrefetchStreams = kNTileVectors * kLanes > kNR ? 2 : 1;

// The weights of one N tile, and the state that all its register tiles share.
template <int kVectors>
struct NTile {
  const int8_t* packed_rows;
  int64_t nr_block_bytes;
  int64_t input_base;
  bool is_pair_safe;
  // While one N tile is computed, the weights of the next are prefetched a little at a time.
  uintptr_t prefetch_address;
  uintptr_t prefetch_step;
  // The accumulators start from these values, which cancel the input's zero point.
  Ints initial_acc[kVectors];
  // These are the accumulators that AMX has stored, row by row.
  const Ints* amx_acc;

  JITQUANT_INLINE Ints weights(const int8_t* packed_row, int vector) const {
    const int channel = vector * kLanes;
    return load<Ints>(packed_row + channel / kNR * nr_block_bytes + channel % kNR * kKR);
  }

  // A GEMV uses each weight only once, so it must prefetch as many bytes as it reads.
  template <int kRows>
  JITQUANT_INLINE void prefetch_next(const int8_t* packed_row) {
    constexpr int kNrBlocks = divide_up(kVectors * kLanes, kNR);
    if constexpr (kRows == 1) {
      JITQUANT_UNROLL for (int nr_block = kNrBlocks; nr_block < 2 * kNrBlocks; ++nr_block) {
        prefetch(reinterpret_cast<uintptr_t>(packed_row) + nr_block * nr_block_bytes);
      }
    } else {
      JITQUANT_UNROLL for (int stream = 0; stream < kPrefetchStreams; ++stream) {
        prefetch(prefetch_address + stream * (kNrBlocks / kPrefetchStreams) * nr_block_bytes);
      }
      prefetch_address += prefetch_step;
    }
  }
};

JITQUANT_INLINE Ints offset_input(Ints input) { return Ints(Bytes(input) ^ uint8_t{kDotInputOffset}); }

// With kSplitInput, each input is split into its low seven bits and its top bit. Two products of either part
// fit in 16 bits for any weights, so AVX2 cannot saturate.
template <bool kSplitInput>
JITQUANT_INLINE Ints dot_accumulate(Ints acc, Ints input, Ints weights) {
  if constexpr (kSplitInput) {
    const Ints low = input & 0x7F7F7F7F;
    return dot4(dot4(acc, low, weights), input ^ low, weights);
  } else {
    return dot4(acc, offset_input(input), weights);
  }
}

// The microkernel for 8-bit weights. `InputReader` decides which inputs each channel reads.
template <class InputReader>
struct Int8Microkernel {
  static constexpr int kMaxRows = kMR;
  static constexpr int kInputBytesPerChannel = InputReader::kInputBytesPerChannel;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void compute(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                      Floats (&values)[kRows][kVectors]) {
    if constexpr (kDotSaturates) {
      if (!n_tile.is_pair_safe) {
        return compute_with<true>(n_tile, m_block, first_row, values);
      }
    }
    compute_with<false>(n_tile, m_block, first_row, values);
  }

  template <bool kSplitInput, int kRows, int kVectors>
  static JITQUANT_INLINE void compute_with(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                           Floats (&values)[kRows][kVectors]) {
    const uint8_t* input_rows[kRows];
    Ints acc[kRows][kVectors];
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      input_rows[row] = m_block.input_rows[first_row + row];
      acc[row][vector] = n_tile.initial_acc[vector];
    });
    for (const KSegment* segment = m_block.k_segments;
         segment != m_block.k_segments + m_block.k_segment_count; ++segment) {
      InputReader::template add_k_segment<kSplitInput>(n_tile, input_rows, *segment, acc);
    }
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { values[row][vector] = to_floats(acc[row][vector]); });
  }
};

// In an ordinary GEMM, every output channel reads the same K group of the input.
struct BroadcastInput {
  static constexpr int kInputBytesPerChannel = 0;

  template <bool kSplitInput, int kRows, int kVectors>
  static JITQUANT_INLINE void add_k_segment(NTile<kVectors>& n_tile, const uint8_t* (&input_rows)[kRows],
                                            const KSegment& segment, Ints (&acc)[kRows][kVectors]) {
    const int8_t* packed_row = n_tile.packed_rows + int64_t{segment.first_k_group} * kPackedRowBytes;
    int64_t offset = segment.offset + n_tile.input_base;
    const int64_t end = offset + int64_t{segment.k_groups} * kKR;
    do {
      n_tile.template prefetch_next<kRows>(packed_row);
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
        const Ints input = splat_k_group(input_rows[row] + offset);
        acc[row][vector] =
            dot_accumulate<kSplitInput>(acc[row][vector], input, n_tile.weights(packed_row, vector));
      });
      packed_row += kPackedRowBytes;
      offset += kKR;
    } while (offset != end);
  }
};

// In a depthwise convolution, each channel reads its own K group of the input.
struct DepthwiseInput {
  static constexpr int kInputBytesPerChannel = kKR;

  template <bool kSplitInput, int kRows, int kVectors>
  static JITQUANT_INLINE void add_k_segment(NTile<kVectors>& n_tile, const uint8_t* (&input_rows)[kRows],
                                            const KSegment& segment, Ints (&acc)[kRows][kVectors]) {
    const int8_t* packed_row = n_tile.packed_rows + int64_t{segment.first_k_group} * kPackedRowBytes;
    const int64_t offset = segment.offset + n_tile.input_base;
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      const auto input = load<Ints>(input_rows[row] + offset + vector * kVectorBytes);
      acc[row][vector] =
          dot_accumulate<kSplitInput>(acc[row][vector], input, n_tile.weights(packed_row, vector));
    });
  }
};

// Adds the products of one half of each byte of a packed row, whose low halves start at `feature`.
template <int kHalf, int kRows, int kVectors>
JITQUANT_INLINE void add_nibbles(const NTile<kVectors>& n_tile, const int8_t* packed_row,
                                 const uint8_t* const* input_rows, int64_t feature,
                                 Ints (&acc)[kRows][kVectors]) {
  for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
    const auto weights = Ints(Words(n_tile.weights(packed_row, vector)) >> (4 * kHalf)) & 0x0F0F0F0F;
    acc[row][vector] =
        dot4(acc[row][vector], weights, splat_k_group(input_rows[row] + feature + kHalf * kKR));
  });
}

// The microkernel for 4-bit weights, which scales its accumulators after each quantization group. Here the
// weights are the unsigned operand and the inputs are the signed one. No pair of products can then saturate,
// and the weights' zero point is cancelled with the sum of the inputs in the group.
struct Int4Microkernel {
  // Each result takes two registers. AVX-512 has those for three rows.
  static constexpr int kRowsThatFit = kLanes == 16 ? 3 : 4;
  static constexpr int kMaxRows = kMR > kRowsThatFit ? kRowsThatFit : kMR;
  static constexpr int kInputBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void compute(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                      Floats (&values)[kRows][kVectors]) {
    const int64_t groups = n_tile.nr_block_bytes / (kInt4GroupRows * kPackedRowBytes);
    const float* group_sums = m_block.group_sums + first_row * groups;
    const int8_t* packed_row = n_tile.packed_rows;
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) { values[row][vector] = Floats{}; });
    for (int64_t group = 0; group < groups; ++group, packed_row += kPackedRowBytes) {
      Ints acc[kRows][kVectors] = {};
      JITQUANT_UNROLL for (int feature = 0; feature < kInt4GroupSize;
                           feature += 2 * kKR, packed_row += kPackedRowBytes) {
        n_tile.template prefetch_next<kRows>(packed_row);
        add_nibbles<0>(n_tile, packed_row, m_block.input_rows + first_row, group * kInt4GroupSize + feature,
                       acc);
        add_nibbles<1>(n_tile, packed_row, m_block.input_rows + first_row, group * kInt4GroupSize + feature,
                       acc);
      }
      n_tile.template prefetch_next<kRows>(packed_row);
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
        const auto qparams = Words(n_tile.weights(packed_row, vector));
        const Floats correction = splat(-group_sums[row * groups + group]);
        const Floats sum = fmadd(Floats(qparams << 16), correction, to_floats(acc[row][vector]));
        values[row][vector] = fmadd(sum, Floats(qparams & 0xFFFF0000), values[row][vector]);
      });
    }
  }
};

// The microkernel for the high nibbles of 8-bit weights.
struct HighNibbleMicrokernel {
  static constexpr int kMaxRows = kMR > 4 ? 4 : kMR;
  static constexpr int kInputBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void compute(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                      Floats (&values)[kRows][kVectors]) {
    // With one accumulator, the latency of the dot product would be the limit, and not memory.
    Ints low[kRows][kVectors] = {};
    Ints high[kRows][kVectors] = {};
    const int8_t* packed_row = n_tile.packed_rows;
    for (int64_t feature = 0; packed_row != n_tile.packed_rows + n_tile.nr_block_bytes;
         feature += 2 * kKR, packed_row += kPackedRowBytes) {
      n_tile.template prefetch_next<kRows>(packed_row);
      add_nibbles<0>(n_tile, packed_row, m_block.input_rows + first_row, feature, low);
      add_nibbles<1>(n_tile, packed_row, m_block.input_rows + first_row, feature, high);
    }
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      values[row][vector] = fmadd(to_floats(low[row][vector] + high[row][vector]), splat(16),
                                  splat(m_block.group_sums[first_row + row]));
    });
  }
};

// The microkernels for nibbles take signed inputs, so they do not read the weight sums.
template <class Microkernel>
constexpr bool kCancelsZeroPoint =
    !std::is_same_v<Microkernel, Int4Microkernel> && !std::is_same_v<Microkernel, HighNibbleMicrokernel>;

// With few rows a GEMM is bound by memory, which is fastest if it is read in order. So this runs a
// microkernel on one NR block after another, while it prefetches the next.
template <class Microkernel>
struct StreamingMicrokernel {
  static constexpr int kBlockVectors = kNR / kLanes;
  static constexpr int kMaxRows = kBlockVectors == 1 ? 8 : Microkernel::kMaxRows;
  static constexpr int kInputBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void compute(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                      Floats (&values)[kRows][kVectors]) {
    NTile<kBlockVectors> block{n_tile.packed_rows,
                               n_tile.nr_block_bytes,
                               n_tile.input_base,
                               n_tile.is_pair_safe,
                               0,
                               kPackedRowBytes,
                               {},
                               nullptr};
    for (int first = 0; first < kVectors; first += kBlockVectors, block.packed_rows += block.nr_block_bytes) {
      block.prefetch_address = reinterpret_cast<uintptr_t>(block.packed_rows) + block.nr_block_bytes;
      if constexpr (kCancelsZeroPoint<Microkernel>) {
        std::memcpy(block.initial_acc, &n_tile.initial_acc[first], sizeof block.initial_acc);
      }
      Floats own[kRows][kBlockVectors];
      Microkernel::compute(block, m_block, first_row, own);
      for_each_in_tile<kRows, kBlockVectors>(
          [&](int row, int vector) { values[row][first + vector] = own[row][vector]; });
    }
  }
};

template <class Microkernel>
constexpr bool kCancelsZeroPoint<StreamingMicrokernel<Microkernel>> = kCancelsZeroPoint<Microkernel>;

}  // namespace turbo::JITQUANT_ISA
