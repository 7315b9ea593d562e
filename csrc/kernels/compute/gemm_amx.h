// The 8-bit GEMM on Intel AMX. AMX only accumulates, and the epilogue is the same as in gemm.h.
#pragma once

#include "compute/gemm.h"

namespace turbo::JITQUANT_ISA {

// An AMX block is two TMM registers of rows by two NR blocks. Its accumulators take registers 0 to 3, its
// inputs take 4 and 5, and its weights take 6 and 7.
constexpr int kAmxBlockRows = 2 * kTmmRows;
constexpr int kFirstInputTmm = 4;
constexpr int kFirstWeightsTmm = 6;

// AMX covers K in `count` steps of equal size, and leaves the last few K groups to AVX-512.
struct KSteps {
  int count;
  int k_groups;

  int total() const { return count * k_groups; }
};

inline KSteps split_k(int k_groups) {
  const auto count = static_cast<int>(divide_up(k_groups, kTmmRows));
  const KSteps even{count, k_groups / count};
  const KSteps full{k_groups / kTmmRows, kTmmRows};
  return even.total() > full.total() ? even : full;
}

inline TileConfig make_tile_config(int rows, int k_groups) {
  TileConfig config;
  for (int tmm = 0; tmm < kTmmRegisters; ++tmm) {
    const bool holds_input = tmm >= kFirstInputTmm && tmm < kFirstWeightsTmm;
    config.rows[tmm] = tmm < kFirstWeightsTmm ? rows : k_groups;
    config.row_bytes[tmm] = holds_input ? k_groups * kKR : kPackedRowBytes;
  }
  return config;
}

// Calls `visit` with the constants from 0 to kCount - 1, where kCount is 1 or 2.
template <int kCount, class Visit>
JITQUANT_INLINE void for_each_tmm(Visit visit) {
  visit(std::integral_constant<int, 0>{});
  if constexpr (kCount == 2) {
    visit(std::integral_constant<int, 1>{});
  }
}

// This microkernel starts from the accumulators that AMX stored in `n_tile.amx_acc`, and adds the remaining K
// groups.
struct AmxRemainderMicrokernel {
  static constexpr int kMaxRows = 4;
  static constexpr int kInputBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void compute(NTile<kVectors>& n_tile, const MBlock& m_block, int first_row,
                                      Floats (&values)[kRows][kVectors]) {
    const uint8_t* input_rows[kRows];
    Ints acc[kRows][kVectors];
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      acc[row][vector] = n_tile.initial_acc[vector] + n_tile.amx_acc[(first_row + row) * kVectors + vector];
    });
    if (m_block.k_segments->k_groups > 0) {
      JITQUANT_UNROLL for (int row = 0; row < kRows; ++row) {
        input_rows[row] = m_block.input_rows[first_row + row];
      }
      BroadcastInput::add_k_segment<false>(n_tile, input_rows, *m_block.k_segments, acc);
    }
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { values[row][vector] = to_floats(acc[row][vector]); });
  }
};

struct AmxBlock {
  const uint8_t* input;
  int64_t row_stride;
  // The second TMM register of inputs starts this many rows after the first.
  int second_row;
  KSteps k_steps;
};

template <int kRowTmms, int kColumnTmms, int kVectors>
JITQUANT_INLINE void accumulate_block(const AmxBlock block, NTile<kVectors>& n_tile, int first_vector,
                                      Ints* acc) {
  const auto for_each_acc = [](auto visit) {
    for_each_tmm<kRowTmms>([&](auto m) { for_each_tmm<kColumnTmms>([&](auto n) { visit(m, n); }); });
  };
  const uint8_t* input = block.input;
  const int64_t nr_block_bytes = n_tile.nr_block_bytes;
  const int8_t* packed_rows = n_tile.packed_rows + first_vector * nr_block_bytes;
  const uintptr_t prefetch_step = n_tile.prefetch_step;
  uintptr_t prefetch_address = n_tile.prefetch_address;
  for_each_acc([](auto m, auto n) { tile_zero<2 * m + n>(); });
  for (int step = 0; step < block.k_steps.count; ++step) {
    for_each_acc([&](auto m, auto n) {
      if constexpr (n == 0) {
        tile_load<kFirstInputTmm + m, false>(input + m * block.second_row * block.row_stride,
                                             block.row_stride);
      }
      if constexpr (m == 0) {
        tile_load<kFirstWeightsTmm + n, true>(packed_rows + n * nr_block_bytes, kPackedRowBytes);
      }
      tile_dpbusd<2 * m + n, kFirstInputTmm + m, kFirstWeightsTmm + n>();
    });
    for (const uintptr_t end = prefetch_address + prefetch_step; prefetch_address < end;
         prefetch_address += kCacheLine) {
      prefetch(prefetch_address);
    }
    input += block.k_steps.k_groups * kKR;
    packed_rows += block.k_steps.k_groups * kPackedRowBytes;
  }
  n_tile.prefetch_address = prefetch_address;
  for_each_acc([&](auto m, auto n) {
    tile_store<2 * m + n>(acc + m * block.second_row * kVectors + first_vector + n, kVectors * kVectorBytes);
  });
}

// These cache lines arrive while AMX is busy.
template <int kVectors>
JITQUANT_INLINE void prefetch_output(const float* output, const int64_t* output_offsets, int rows) {
  for (int row = 0; row < rows; ++row) {
    JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      __builtin_prefetch(output + output_offsets[row] + vector * kLanes);
    }
  }
}

template <int kVectors>
JITQUANT_KERNEL void run_n_tile_amx(const GemmParams& gemm, KSteps k_steps, int64_t channel,
                                    int64_t columns) {
  const MBlock& m_block = *gemm.m_blocks;
  const int64_t blocks = divide_up(m_block.rows, kAmxBlockRows) * divide_up(kVectors, 2);
  NTileState<kVectors> state;
  begin_n_tile<AmxRemainderMicrokernel>(state, gemm, channel, columns,
                                        divide_up(kVectors * k_steps.k_groups, blocks) * kPackedRowBytes);
  init_accumulators(gemm, m_block, channel, state.n_tile.initial_acc);
  const KSegment remainder{k_steps.total() * kKR, k_steps.total(),
                           m_block.k_segments->k_groups - k_steps.total(), 0, 0};
  const int height = m_block.rows < kTmmRows ? m_block.rows : kTmmRows;
  const bool spills = !epilogue_fits_in_registers(gemm.epilogue, columns);
  Ints acc[kAmxBlockRows * kVectors];
  Floats spilled[kAmxBlockRows * kVectors];
  for (int row = 0; row < m_block.rows; row += kAmxBlockRows) {
    const int rows = m_block.rows - row < kAmxBlockRows ? m_block.rows - row : kAmxBlockRows;
    // A TMM register that would reach past the last row starts earlier, and so computes some rows again.
    const int overlap = rows < height ? height - rows : 0;
    const AmxBlock block{m_block.input_rows[row - overlap] + gemm.input_base, m_block.row_stride,
                         rows - height, k_steps};
    if (gemm.epilogue.output_is_float) {
      prefetch_output<kVectors>(static_cast<float*>(gemm.epilogue.output) + state.output_base,
                                m_block.output_offsets + row, rows);
    }
    for (int vector = 0; vector < kVectors; vector += 2) {
      dispatch_constant<2>(divide_up(rows, height), [&](auto m) {
        dispatch_constant<2>(kVectors - vector, [&](auto n) {
          accumulate_block<decltype(m)::value, decltype(n)::value>(block, state.n_tile, vector, acc);
        });
      });
    }
    state.n_tile.amx_acc = acc + overlap * kVectors;
    const float* row_scales = m_block.row_scales == nullptr ? nullptr : m_block.row_scales + row;
    const MBlock block_rows{
        m_block.input_rows + row, m_block.output_offsets + row, rows, &remainder, 1, row_scales};
    run_rows<AmxRemainderMicrokernel>(state, block_rows, 0, rows, spills ? spilled : nullptr);
    if (spills) {
      apply_epilogue_spilled({spilled, rows, columns, block_rows.output_offsets, state.output_base},
                             gemm.epilogue);
    }
  }
}

inline void run_gemm_amx(const GemmParams& gemm) {
  const MBlock& m_block = *gemm.m_blocks;
  if (m_block.row_stride == 0 || m_block.rows < kMinAmxRows ||
      m_block.k_segments->k_groups < kMinAmxKGroups) {
    return run_gemm<Int8Microkernel<BroadcastInput>>(gemm);
  }
  const KSteps k_steps = split_k(m_block.k_segments->k_groups);
  tile_load_config(make_tile_config(m_block.rows < kTmmRows ? m_block.rows : kTmmRows, k_steps.k_groups));
  constexpr int kNTile = kNTileVectors * kLanes;
  const int64_t channels = gemm.nr_blocks.channels;
  for (int64_t channel = 0; channel < channels; channel += kNTile) {
    const int64_t columns = channels - channel < kNTile ? channels - channel : kNTile;
    dispatch_constant<kNTileVectors>(divide_up(columns, kLanes), [&](auto vectors) {
      run_n_tile_amx<decltype(vectors)::value>(gemm, k_steps, channel, columns);
    });
  }
  tile_release();
}

}  // namespace turbo::JITQUANT_ISA
