// The GEMM loop nest. It splits the channels into N tiles and the rows into register tiles, and runs a
// microkernel and the epilogue on each register tile.
#pragma once

#include <type_traits>

#include "compute/gemm_microkernels.h"

namespace turbo::JITQUANT_ISA {

// Calls `call` with a compile-time constant that equals `count`, which is from 1 to kMax.
template <int kMax, class Call>
JITQUANT_INLINE void dispatch_constant(int64_t count, Call call) {
  if constexpr (kMax > 1) {
    if (count < kMax) {
      return dispatch_constant<kMax - 1>(count, call);
    }
  }
  call(std::integral_constant<int, kMax>{});
}

template <int kVectors>
struct NTileState {
  NTile<kVectors> n_tile;
  Floats scale[kVectors];
  Floats bias[kVectors];
  const Epilogue* epilogue;
  int64_t output_base;
  int columns;
};

// Rows of floats are too far apart for the hardware prefetcher, so each register tile prefetches its rows'
// part of the next N tile.
template <int kRows, int kVectors>
JITQUANT_INLINE void prefetch_next_floats(const void* floats, const int64_t* output_offsets,
                                          int64_t output_base) {
  constexpr int kBytes = kVectors * kVectorBytes;
  for_each_in_tile<kRows, divide_up(kBytes, kCacheLine)>([&](int row, int cache_line) {
    prefetch(reinterpret_cast<uintptr_t>(floats) + (output_offsets[row] + output_base) * sizeof(float) +
             kBytes + cache_line * kCacheLine);
  });
}

// Runs `tiles` register tiles of one size. If `spilled` is null, it applies the epilogue in registers.
// Otherwise it stores the values there, and the caller applies the epilogue.
template <class Microkernel, int kRows, int kVectors>
JITQUANT_KERNEL void run_register_tiles(NTileState<kVectors>& state, const MBlock m_block, int first_row,
                                        int tiles, Floats* spilled) {
  NTile<kVectors> n_tile = state.n_tile;
  for (const int end = first_row + tiles * kRows; first_row < end; first_row += kRows) {
    Floats values[kRows][kVectors];
    if (state.epilogue->output_is_float) {
      prefetch_next_floats<kRows, kVectors>(state.epilogue->output, m_block.output_offsets + first_row,
                                            state.output_base);
      if (state.epilogue->residual_is_float) {
        prefetch_next_floats<kRows, kVectors>(state.epilogue->residual, m_block.output_offsets + first_row,
                                              state.output_base);
      }
    }
    Microkernel::compute(n_tile, m_block, first_row, values);
    if (m_block.row_scales != nullptr) {
      for_each_in_tile<kRows, kVectors>(
          [&](int row, int vector) { values[row][vector] *= m_block.row_scales[first_row + row]; });
    }
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      values[row][vector] = fmadd(values[row][vector], state.scale[vector], state.bias[vector]);
    });
    if (spilled == nullptr) {
      apply_epilogue_in_registers(values, *state.epilogue,
                                  {m_block.output_offsets + first_row, state.output_base, state.columns});
    } else {
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) { *spilled++ = values[row][vector]; });
    }
  }
  state.n_tile.prefetch_address = n_tile.prefetch_address;
}

// Runs some rows of an M block. The last two register tiles split the remaining rows evenly, because a tile
// of one row is slow.
template <class Microkernel, int kVectors>
JITQUANT_INLINE void run_rows(NTileState<kVectors>& state, const MBlock& m_block, int first_row, int rows,
                              Floats* spilled) {
  constexpr int kMax = Microkernel::kMaxRows;
  while (rows > 0) {
    int height = kMax;
    int tiles = rows / kMax - (rows % kMax == 0 ? 0 : 1);
    if (tiles <= 0) {
      height = rows <= kMax ? rows : (rows + 1) / 2;
      tiles = 1;
    }
    dispatch_constant<kMax>(height, [&](auto constant) {
      run_register_tiles<Microkernel, decltype(constant)::value>(state, m_block, first_row, tiles, spilled);
    });
    const int done = tiles * height;
    first_row += done;
    rows -= done;
    spilled = spilled == nullptr ? nullptr : spilled + done * kVectors;
  }
}

// Computes the initial accumulators, which cancel the input's zero point. Taps in the padding are skipped, so
// only the taps that the M block reads are counted.
template <int kVectors>
JITQUANT_INLINE void init_accumulators(const GemmParams& gemm, const MBlock& m_block, int64_t channel,
                                       Ints (&initial_acc)[kVectors]) {
  const NrBlocks& nr_blocks = gemm.nr_blocks;
  const int input_offset = kDotInputOffset - gemm.zero_point;
  JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    Ints weight_sums{};
    for (const KSegment* segment = m_block.k_segments;
         input_offset != 0 && segment != m_block.k_segments + m_block.k_segment_count; ++segment) {
      const int32_t* tap_sums = nr_blocks.tap_sums + channel + vector * kLanes;
      weight_sums =
          Ints(Words(weight_sums) + load<Words>(tap_sums + segment->end_tap * nr_blocks.tap_sums_stride) -
               load<Words>(tap_sums + segment->first_tap * nr_blocks.tap_sums_stride));
    }
    initial_acc[vector] = Ints(Words(weight_sums) * static_cast<uint32_t>(input_offset));
  }
}

template <int kVectors>
JITQUANT_INLINE void load_scale_and_bias(const GemmParams& gemm, int64_t channel, Floats (&scale)[kVectors],
                                         Floats (&bias)[kVectors]) {
  const NrBlocks& nr_blocks = gemm.nr_blocks;
  JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    const int64_t pos = channel + vector * kLanes;
    bias[vector] =
        fmadd(load<Floats>(nr_blocks.bias + pos), splat(gemm.bias_multiplier), splat(gemm.bias_addend));
    scale[vector] = load<Floats>(nr_blocks.scale + pos) * gemm.scale_multiplier;
  }
}

template <class Microkernel, int kVectors>
JITQUANT_INLINE void begin_n_tile(NTileState<kVectors>& state, const GemmParams& gemm, int64_t channel,
                                  int64_t columns, uintptr_t prefetch_step) {
  const NrBlocks& nr_blocks = gemm.nr_blocks;
  NTile<kVectors>& n_tile = state.n_tile;
  n_tile.nr_block_bytes = nr_blocks.packed_rows_per_block * kPackedRowBytes;
  n_tile.packed_rows = nr_blocks.packed_rows + channel / kNR * n_tile.nr_block_bytes;
  n_tile.input_base = gemm.input_base + channel * Microkernel::kInputBytesPerChannel;
  n_tile.is_pair_safe = nr_blocks.is_pair_safe;
  n_tile.prefetch_address =
      reinterpret_cast<uintptr_t>(n_tile.packed_rows + divide_up(columns, kNR) * n_tile.nr_block_bytes);
  n_tile.prefetch_step = prefetch_step;
  state.epilogue = &gemm.epilogue;
  state.output_base = gemm.output_base + channel;
  state.columns = static_cast<int>(columns);
  load_scale_and_bias(gemm, channel, state.scale, state.bias);
}

template <class Microkernel, int kVectors>
JITQUANT_KERNEL void run_n_tile(const GemmParams& gemm, int64_t channel, int64_t columns,
                                uintptr_t prefetch_step) {
  NTileState<kVectors> state;
  begin_n_tile<Microkernel>(state, gemm, channel, columns, prefetch_step);
  constexpr int kSpilledRows = 6 * Microkernel::kMaxRows;
  Floats spilled[round_up(kSpilledRows * kVectors, kBatchVectors)];
  const bool spills = !epilogue_fits_in_registers(gemm.epilogue, columns);
  for (const MBlock* m_block = gemm.m_blocks; m_block != gemm.m_blocks + gemm.m_block_count; ++m_block) {
    if constexpr (kCancelsZeroPoint<Microkernel>) {
      init_accumulators(gemm, *m_block, channel, state.n_tile.initial_acc);
    }
    if (!spills) {
      run_rows<Microkernel>(state, *m_block, 0, m_block->rows, nullptr);
      continue;
    }
    for (int row = 0; row < m_block->rows; row += kSpilledRows) {
      const int rows = m_block->rows - row < kSpilledRows ? m_block->rows - row : kSpilledRows;
      run_rows<Microkernel>(state, *m_block, row, rows, spilled);
      apply_epilogue_spilled({spilled, rows, columns, m_block->output_offsets + row, state.output_base},
                             gemm.epilogue);
    }
  }
}

// These are read in runs that are too short for the hardware prefetcher.
template <class Microkernel>
JITQUANT_INLINE void prefetch_channel_vectors(const NrBlocks& nr_blocks, int64_t channel) {
  const void* const vectors[] = {nr_blocks.scale, nr_blocks.bias, nr_blocks.tap_sums,
                                 nr_blocks.tap_sums + nr_blocks.tap_sums_stride};
  for_each_in_tile<kCancelsZeroPoint<Microkernel> ? 4 : 2, kMaxNTile / kNR>([&](int vector, int block) {
    prefetch(reinterpret_cast<uintptr_t>(vectors[vector]) + (channel + block * kNR) * sizeof(float));
  });
}

template <class Microkernel>
void run_gemm(const GemmParams& gemm) {
  constexpr int kNTile = kNTileVectors * kLanes;
  static_assert(kNTile % kNR == 0, "an N tile must start at an NR block");
  int rows = 0;
  for (const MBlock* m_block = gemm.m_blocks; m_block != gemm.m_blocks + gemm.m_block_count; ++m_block) {
    rows += m_block->rows;
  }
  const int64_t channels = gemm.nr_blocks.channels;
  int64_t channel = 0;
  if constexpr (Microkernel::kInputBytesPerChannel == 0) {
    using Streaming = StreamingMicrokernel<Microkernel>;
    for (; rows <= Streaming::kMaxRows && channel + kMaxNTile <= channels; channel += kMaxNTile) {
      prefetch_channel_vectors<Microkernel>(gemm.nr_blocks, channel + kMaxNTile);
      run_n_tile<Streaming, kMaxNTile / kLanes>(gemm, channel, kMaxNTile, 0);
    }
  }
  // At this prefetch rate, the next N tile's weights have arrived when the current one is done.
  const int64_t prefetch_step =
      divide_up(kNTile * kKR / kPrefetchStreams, divide_up(rows, Microkernel::kMaxRows));
  for (; channel < channels; channel += kNTile) {
    const int64_t columns = channels - channel < kNTile ? channels - channel : kNTile;
    dispatch_constant<kNTileVectors>(divide_up(columns, kLanes), [&](auto vectors) {
      run_n_tile<Microkernel, decltype(vectors)::value>(
          gemm, channel, columns, prefetch_step < kCacheLine ? prefetch_step : kCacheLine);
    });
  }
}

}  // namespace turbo::JITQUANT_ISA
