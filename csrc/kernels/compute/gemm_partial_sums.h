// The 8-bit GEMM on AVX2 for dynamically quantized rows, which adds products in 16 bits before it widens
// them.
//
// AVX2 needs two multiplies for a dot product: one gives sums of two products in 16 bits, and one widens
// those. This kernel widens once for each chunk of K groups. A 16-bit lane starts from minus the zero point's
// share, and wraps, so it ends at the true sum whenever that fits. By the Cauchy-Schwarz inequality it fits
// if the norms of the lane's inputs and weights multiply to at most INT16_MAX. The kernel checks that for
// each chunk, and otherwise widens after every K group. So its sums are exact for any data.
#pragma once

#include "compute/gemm.h"
#include "compute/reductions.h"

namespace turbo::JITQUANT_ISA {

// With fewer rows, measuring the weights costs more than it saves.
constexpr int kMinPartialSumRows = 9;
// A register tile has this many rows, because each accumulator takes two registers.
constexpr int kPartialSumRows = 3;
static_assert(kNTileVectors * kLanes == kNR);

JITQUANT_INLINE Halves zero_point_share(Ints weights) {
  return multiply_pairs(Ints(Bytes{} + uint8_t{kDynamicZeroPoint}), weights);
}

// Adds the squares of each two signed bytes to `sums`, which saturate. For -128 it adds too much, which is
// safe.
JITQUANT_INLINE Halves add_squares(Halves sums, Ints x) {
  const Ints magnitudes = absolute_bytes(x);
  return add_saturating(sums, multiply_pairs(magnitudes, magnitudes));
}

// The norms that decide which chunks of kKGroups K groups are safe. They are kept in an M block's workspace.
template <int kKGroups>
struct ChunkNorms {
  static_assert(kKGroups >= kMinChunkKGroups && kKGroups <= kLanes);

  int64_t chunks;
  int64_t row_stride;
  // For each chunk of the current N tile, these are the values that its 16-bit lanes start from.
  Halves (*starts)[kNTileVectors];
  // For each chunk of that tile, inputs are safe if their squared norm is below this.
  int32_t* limits;
  // For each row and chunk, this is the largest squared norm in the register tile that starts at that row.
  int32_t* squares;

  JITQUANT_INLINE explicit ChunkNorms(const MBlock& m_block)
      : chunks(m_block.k_segments->k_groups / kKGroups),
        row_stride(round_up(chunks, kLanes)),
        starts(static_cast<Halves (*)[kNTileVectors]>(m_block.workspace)),
        limits(reinterpret_cast<int32_t*>(starts + chunks)),
        squares(limits + row_stride) {}

  JITQUANT_KERNEL void measure_inputs(const uint8_t* const* input_rows, int rows) const {
    const Ints is_in_chunk = lane_indices() < kKGroups;
    const auto add = [](Floats a, Floats b) { return Floats(add_saturating(Halves(a), Halves(b))); };
    const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
    for (int64_t first = 0; first < chunks; first += kLanes) {
      Ints later[kPartialSumRows] = {};
      for (int row = rows - 1; row >= 0; --row) {
        Floats by_chunk[kLanes];
        JITQUANT_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const int64_t chunk = first + lane < chunks ? first + lane : first;
          const auto input = load<Bytes>(input_rows[row] + chunk * kKGroups * kKR);
          by_chunk[lane] =
              Floats(add_squares(Halves{}, Ints(input ^ uint8_t{kDynamicZeroPoint}) & is_in_chunk));
        }
        const auto sums = Words(reduce_each(by_chunk, add));
        const Ints own = larger(Ints(sums & 0xFFFF), Ints(sums >> 16));
        JITQUANT_UNROLL for (int index = kPartialSumRows - 1; index > 0; --index) {
          later[index] = larger(own, later[index - 1]);
        }
        later[0] = own;
        store(squares + row * row_stride + first, later[kPartialSumRows - 1]);
      }
    }
  }

  JITQUANT_KERNEL void measure_weights(const int8_t* packed_row) const {
    for (int64_t chunk = 0; chunk < chunks; ++chunk, packed_row += kKGroups * kPackedRowBytes) {
      Halves shares[kNTileVectors] = {};
      Halves sums[kNTileVectors] = {};
      for_each_in_tile<kKGroups, kNTileVectors>([&](int k_group, int vector) {
        const auto weights = load<Ints>(packed_row + k_group * kPackedRowBytes + vector * kVectorBytes);
        shares[vector] += zero_point_share(weights);
        sums[vector] = add_squares(sums[vector], weights);
      });
      JITQUANT_UNROLL for (int vector = 0; vector < kNTileVectors; ++vector) {
        starts[chunk][vector] = -shares[vector];
      }
      limits[chunk] = largest_lane(sums[0] > sums[1] ? sums[0] : sums[1]);
    }
    for_each_vector(chunks, [&](int64_t first, int count) {
      const auto largest = Ints(load_bytes(limits + first, 4 * count));
      // The numerator is a little under the square of INT16_MAX, to allow for the rounding of the quotient. A
      // sum that has saturated could be any larger number, so it is never safe.
      const Floats quotients = minimum(32766.F * 32766.F / to_floats(largest + 1), splat(UINT16_MAX));
      store(limits + first, __builtin_convertvector(quotients, Ints) & (largest < UINT16_MAX));
    });
  }
};

template <int kKGroups>
struct PartialSumsMicrokernel {
  static constexpr int kMaxRows = kPartialSumRows;
  static constexpr int kInputBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void compute(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                      Floats (&values)[kRows][kVectors]) {
    const ChunkNorms<kKGroups> norms(m_block);
    const int32_t* const squares = norms.squares + first_row * norms.row_stride;
    const int64_t row_stride = m_block.row_stride;
    const uint8_t* input = m_block.input_rows[first_row];
    const int8_t* packed_row = n_tile.packed_rows;
    Ints acc[kRows][kVectors] = {};
    // This adds `count` K groups in 16 bits, and widens the sums.
    const auto add_chunk = [&](auto count, const Halves* starts) {
      Halves sums[kRows][kVectors];
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) { sums[row][vector] = starts[vector]; });
      JITQUANT_UNROLL for (int k_group = 0; k_group < decltype(count)::value; ++k_group) {
        for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
          const Ints x = splat_k_group(input + row * row_stride);
          sums[row][vector] =
              in_register(sums[row][vector] + multiply_pairs(x, n_tile.weights(packed_row, vector)));
        });
        input += kKR;
        packed_row += kPackedRowBytes;
      }
      for_each_in_tile<kRows, kVectors>(
          [&](int row, int vector) { acc[row][vector] = add_widened(acc[row][vector], sums[row][vector]); });
    };
    // The weights are pair-safe, so the sum for one K group always fits.
    const auto add_singly = [&](int k_groups) {
      for (; k_groups > 0; --k_groups) {
        Halves starts[kVectors];
        JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          starts[vector] = -zero_point_share(n_tile.weights(packed_row, vector));
        }
        add_chunk(std::integral_constant<int, 1>{}, starts);
      }
    };
    for (int64_t chunk = 0; chunk < norms.chunks; ++chunk) {
      prefetch(n_tile.prefetch_address);
      n_tile.prefetch_address += n_tile.prefetch_step;
      if (JITQUANT_LIKELY(squares[chunk] < norms.limits[chunk])) {
        add_chunk(std::integral_constant<int, kKGroups>{}, norms.starts[chunk]);
      } else {
        add_singly(kKGroups);
      }
    }
    add_singly(m_block.k_segments->k_groups % kKGroups);
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { values[row][vector] = to_floats(acc[row][vector]); });
  }
};

// Runs the GEMM in chunks of kKGroups, unless its first rows and channels show that more than one chunk in
// `rarity` would be unsafe. An unsafe chunk takes twice as long.
template <int kKGroups>
bool try_partial_sums(const GemmParams& gemm, int rarity) {
  const MBlock& m_block = *gemm.m_blocks;
  const NrBlocks& nr_blocks = gemm.nr_blocks;
  const ChunkNorms<kKGroups> norms(m_block);
  norms.measure_inputs(m_block.input_rows, kMinPartialSumRows);
  norms.measure_weights(nr_blocks.packed_rows);
  int64_t unsafe = 0;
  for (int row = 0; row < kMinPartialSumRows; row += kPartialSumRows) {
    for (int64_t chunk = 0; chunk < norms.chunks; ++chunk) {
      unsafe += norms.squares[row * norms.row_stride + chunk] < norms.limits[chunk] ? 0 : 1;
    }
  }
  if (unsafe * rarity >= norms.chunks * (kMinPartialSumRows / kPartialSumRows)) {
    return false;
  }
  norms.measure_inputs(m_block.input_rows, m_block.rows);
  // At this prefetch rate, the next N tile's weights have arrived when the current one is done.
  const int prefetch_step = 1 + kKGroups * kPackedRowBytes * kPartialSumRows / m_block.rows;
  for (int64_t channel = 0; channel < nr_blocks.channels; channel += kNR) {
    norms.measure_weights(nr_blocks.packed_rows + channel * nr_blocks.packed_rows_per_block * kKR);
    const int64_t columns = nr_blocks.channels - channel < kNR ? nr_blocks.channels - channel : kNR;
    dispatch_constant<kNTileVectors>(divide_up(columns, kLanes), [&](auto vectors) {
      run_n_tile<PartialSumsMicrokernel<kKGroups>, decltype(vectors)::value>(
          gemm, channel, columns, prefetch_step < kCacheLine ? prefetch_step : kCacheLine);
    });
  }
  return true;
}

// Longer chunks are a few percent faster, but are more often unsafe.
inline void run_gemm_partial_sums(const GemmParams& gemm) {
  const MBlock& m_block = *gemm.m_blocks;
  const bool may_gain =
      m_block.workspace != nullptr && m_block.rows >= kMinPartialSumRows && gemm.nr_blocks.is_pair_safe;
  if (!may_gain || !(try_partial_sums<8>(gemm, 32) || try_partial_sums<6>(gemm, 24) ||
                     try_partial_sums<kMinChunkKGroups>(gemm, 5))) {
    run_gemm<Int8Microkernel<BroadcastInput>>(gemm);
  }
}

}  // namespace turbo::JITQUANT_ISA
