// A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3), with the same integer sums as the GEMM.
//
// Each of a tile's 36 positions is one GEMM of 16-bit operands, whose rows are tiles. Transforming the
// weights costs only as much as a few tiles do, so it is done in each call, and packs stay as they are.
#pragma once

#include "compute/gemm.h"
#include "compute/winograd_tiles.h"
#include "compute/winograd_transforms.h"

namespace turbo::JITQUANT_ISA {

constexpr int kWinogradVectors = 2;
constexpr int kWinogradRows = kMR * kNTileVectors / kWinogradVectors;
// The sums are of inputs minus this, which halves their range.
constexpr int kWinogradCentre = 128;

// The three arrays in the workspace. K is cut into chunks, so that a chunk's transformed weights stay in the
// L2 cache.
struct WinogradBuffers {
  using Inputs = int16_t[kWinogradPositions][kWinogradChunk];
  using Products = Ints[kWinogradVectors][kWinogradPositions];
  // The last vector keeps the positions from mapping to the same cache sets.
  using Weights = Ints[kWinogradChunk / 2 * kWinogradVectors + 1];

  // These are for one chunk of one N tile, by position.
  Weights* weights;
  // These are for one N tile, by tile.
  Products* products;
  // These are by chunk, and then by tile.
  Inputs* inputs;

  explicit WinogradBuffers(const WinogradParams& params)
      : weights(static_cast<Weights*>(params.workspace)),
        products(reinterpret_cast<Products*>(weights + kWinogradPositions)),
        inputs(reinterpret_cast<Inputs*>(products + params.tile_count)) {}
};

JITQUANT_KERNEL void transform_inputs(const WinogradParams params, const WinogradTile tile,
                                      WinogradBuffers::Inputs* transformed) {
  for_each_input_vector<kWinogradInputs>(params, tile, [&](int64_t channel, auto read) {
    auto& positions = transformed[channel / kWinogradChunk * params.tile_count];
    transform_square<InputTransform>(read, [&](int row, Halves(&values)[kWinogradInputs]) {
      // A constant shows only at this position, multiplied by 36.
      if (row == 1) {
        values[1] -= uint16_t{36 * kWinogradCentre};
      }
      JITQUANT_UNROLL for (int column = 0; column < kWinogradInputs; ++column) {
        store(&positions[row * kWinogradInputs + column][channel % kWinogradChunk], values[column]);
      }
    });
  });
}

// Returns the first two or the last two weights of each K group, in 16 bits each.
template <bool kIsLast>
JITQUANT_INLINE Halves widen_pair(Words k_groups) {
  const Words spread = kIsLast ? (k_groups >> 8 & 0xFFFF) | (k_groups & 0xFFFF0000)
                               : (k_groups << 8 & 0xFFFF) | k_groups << 16;
  return Halves(Shorts(spread) >> 8);
}

// Transforms a chunk's K groups, from `first` on. `packed_rows` has the weights of each vector of channels.
template <int kVectors>
JITQUANT_KERNEL void transform_weights(const int8_t* const (&packed_rows)[kVectors], int64_t tap_k_groups,
                                       int64_t first, int64_t k_groups,
                                       WinogradBuffers::Weights* transformed) {
  const int64_t tap_bytes = tap_k_groups * kPackedRowBytes;
  const auto transform_pair = [&](const int8_t* src, auto widen, int64_t index) {
    const auto read = [&](int row, int column) {
      return widen(load<Words>(src + (row * 3 + column) * tap_bytes));
    };
    transform_square<WeightTransform>(read, [&](int row, const Halves(&values)[kWinogradInputs]) {
      JITQUANT_UNROLL for (int column = 0; column < kWinogradInputs; ++column) {
        transformed[row * kWinogradInputs + column][index] = arrange_pairs(Ints(values[column]));
      }
    });
  };
  int64_t slice = first / tap_k_groups;
  for (int64_t k_group = 0; k_group < k_groups; ++k_group) {
    slice += first + k_group == (slice + 1) * tap_k_groups ? 1 : 0;
    for (int vector = 0; vector < kVectors; ++vector) {
      // Each earlier slice has eight more taps.
      const int8_t* src = packed_rows[vector] + (first + k_group) * kPackedRowBytes + slice * 8 * tap_bytes;
      transform_pair(src, [](Words x) { return widen_pair<false>(x); }, 2 * k_group * kVectors + vector);
      transform_pair(src, [](Words x) { return widen_pair<true>(x); }, (2 * k_group + 1) * kVectors + vector);
    }
  }
}

// Runs the GEMM of each position on one chunk of one register tile. Unless the chunk is the first, it adds to
// the products.
template <int kRows, int kVectors>
JITQUANT_KERNEL void multiply_positions(const WinogradBuffers buffers, int64_t channels, bool is_first) {
  for (int position = 0; position < kWinogradPositions; ++position) {
    Ints acc[kRows][kVectors];
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      acc[row][vector] = is_first ? Ints{} : buffers.products[row][vector][position];
    });
    const Ints* weights = buffers.weights[position];
    int64_t channel = 0;
    do {
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
        const Ints pair = splat_k_group(&buffers.inputs[row][position][channel]);
        acc[row][vector] = dot2(acc[row][vector], pair, weights[vector]);
      });
      weights += kVectors;
      channel += 2;
    } while (channel != channels);
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { buffers.products[row][vector][position] = acc[row][vector]; });
  }
}

// What turns the sums of one N tile into the values that the epilogue takes.
template <int kVectors>
struct WinogradOutputs {
  // This is the difference between kWinogradCentre and the zero point, times the sum of the weights.
  Ints offset[kVectors];
  Floats scale[kVectors];
  Floats bias[kVectors];
  int64_t output_base;
  int columns;
};

template <int kVectors>
JITQUANT_KERNEL void finish_tile(const Epilogue& epilogue, const WinogradParams& params,
                                 const WinogradTile tile, const WinogradOutputs<kVectors>& outputs,
                                 const WinogradBuffers::Products& products) {
  Floats values[kWinogradOutputs][kWinogradOutputs][kVectors];
  for (int vector = 0; vector < kVectors; ++vector) {
    const auto read = [&](int row, int column) {
      return Words(products[vector][row * kWinogradInputs + column]);
    };
    transform_square<OutputTransform>(read, [&](int row, const Words(&sums)[kWinogradOutputs]) {
      JITQUANT_UNROLL for (int column = 0; column < kWinogradOutputs; ++column) {
        const Ints sum = OutputTransform::unscaled(sums[column], row, column) + outputs.offset[vector];
        values[row][column][vector] = fmadd(to_floats(sum), outputs.scale[vector], outputs.bias[vector]);
      }
    });
  }
  store_tile(values, epilogue, params, tile, outputs.output_base, outputs.columns);
}

template <int kVectors>
void run_winograd_n_tile(const GemmParams& gemm, const WinogradParams& params, int64_t channel,
                         int64_t columns) {
  const NrBlocks& nr_blocks = gemm.nr_blocks;
  WinogradOutputs<kVectors> outputs;
  load_scale_and_bias(gemm, channel, outputs.scale, outputs.bias);
  for (int vector = 0; vector < kVectors; ++vector) {
    const int32_t* sums =
        nr_blocks.tap_sums + 9 * params.slices * nr_blocks.tap_sums_stride + channel + vector * kLanes;
    outputs.offset[vector] = load<Ints>(sums) * (kWinogradCentre - gemm.zero_point);
  }
  outputs.output_base = gemm.output_base + channel;
  outputs.columns = static_cast<int>(columns);

  const WinogradBuffers buffers(params);
  const int64_t register_tiles = divide_up(params.tile_count, kWinogradRows);
  const int8_t* packed_rows[kVectors];
  for (int vector = 0; vector < kVectors; ++vector) {
    const int64_t output = channel + vector * kLanes;
    packed_rows[vector] = nr_blocks.packed_rows +
                          output / kNR * nr_blocks.packed_rows_per_block * kPackedRowBytes +
                          output % kNR * kKR;
  }
  const int64_t inputs = params.slices * params.inputs;
  for (int64_t input = 0; input < inputs; input += kWinogradChunk) {
    const int64_t count = inputs - input < kWinogradChunk ? inputs - input : kWinogradChunk;
    transform_weights(packed_rows, params.inputs / kKR, input / kKR, count / kKR, buffers.weights);
    for (int64_t index = 0; index < register_tiles; ++index) {
      const int64_t first = params.tile_count * index / register_tiles;
      const int64_t rows = params.tile_count * (index + 1) / register_tiles - first;
      WinogradBuffers own = buffers;
      own.inputs += input / kWinogradChunk * params.tile_count + first;
      // With one chunk, all register tiles use the same memory, which then stays in the cache.
      own.products += inputs > kWinogradChunk ? first : 0;
      dispatch_constant<kWinogradRows>(rows, [&](auto constant) {
        multiply_positions<decltype(constant)::value, kVectors>(own, count, input == 0);
      });
      for (int64_t row = 0; row < rows && input + count == inputs; ++row) {
        finish_tile(gemm.epilogue, params, params.tiles[first + row], outputs, own.products[row]);
      }
    }
  }
}

inline void winograd(const GemmParams& gemm, const WinogradParams& params) {
  const WinogradBuffers buffers(params);
  for (int64_t tile = 0; tile < params.tile_count; ++tile) {
    transform_inputs(params, params.tiles[tile], buffers.inputs + tile);
  }
  constexpr int kNTile = kWinogradVectors * kLanes;
  const int64_t channels = gemm.nr_blocks.channels;
  for (int64_t channel = 0; channel < channels; channel += kNTile) {
    const int64_t columns = channels - channel < kNTile ? channels - channel : kNTile;
    dispatch_constant<kWinogradVectors>(divide_up(columns, kLanes), [&](auto vectors) {
      run_winograd_n_tile<decltype(vectors)::value>(gemm, params, channel, columns);
    });
  }
}

JITQUANT_KERNEL int64_t largest_filter_norm(const NrBlocks& nr_blocks) {
  using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));
  constexpr int kVectors = kNR / kLanes;
  int64_t largest = 0;
  const int8_t* packed_row = nr_blocks.packed_rows;
  for (int64_t channel = 0; channel < nr_blocks.channels; channel += kNR) {
    Ints sums[kVectors] = {};
    for (int64_t row = 0; row < nr_blocks.packed_rows_per_block; ++row, packed_row += kPackedRowBytes) {
      JITQUANT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const auto weights = load<Bytes>(packed_row + vector * kVectorBytes);
        const Bytes magnitudes = SignedBytes(weights) < 0 ? -weights : weights;
        sums[vector] +=
            dot4(Ints{} + kKR * kDotInputOffset, offset_input(Ints(magnitudes)), Ints{} + 0x01010101);
      }
    }
    for (int lane = 0; lane < kNR; ++lane) {
      const int32_t sum = sums[lane / kLanes][lane % kLanes];
      largest = sum > largest ? sum : largest;
    }
  }
  return largest;
}

}  // namespace turbo::JITQUANT_ISA
