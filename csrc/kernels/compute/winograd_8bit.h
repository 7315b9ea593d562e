// The input and output transforms of Winograd's F(2x2, 3x3), around GEMMs of dynamically quantized rows.
#pragma once

#include "compute/reductions.h"
#include "compute/winograd_tiles.h"

namespace turbo::JITQUANT_ISA {

struct SmallInputTransform {
  static constexpr int kFrom = kWinograd8Inputs;
  static constexpr int kTo = kWinograd8Inputs;

  static JITQUANT_INLINE void apply(const Halves (&x)[kFrom], Halves (&y)[kTo]) {
    y[0] = x[0] - x[2];
    y[1] = x[1] + x[2];
    y[2] = x[2] - x[1];
    y[3] = x[1] - x[3];
  }
};

struct SmallOutputTransform {
  static constexpr int kFrom = kWinograd8Inputs;
  static constexpr int kTo = kWinograd8Outputs;

  static JITQUANT_INLINE void apply(const Floats (&m)[kFrom], Floats (&y)[kTo]) {
    y[0] = m[0] + (m[1] + m[2]);
    y[1] = (m[1] - m[2]) - m[3];
  }
};

// Rounds a padded row to at most 127 in magnitude, and returns its scale. A row that fits is left exact.
JITQUANT_INLINE float quantize_shorts(const int16_t* row, int64_t length, uint8_t* quantized) {
  using HalfBytes = uint8_t __attribute__((vector_size(kVectorBytes / 2)));
  const auto larger = [](Shorts a, Shorts b) { return a > b ? a : b; };
  Shorts largest = Shorts{} + int16_t{INT8_MAX};
  for (int64_t pos = 0; pos < length; pos += 2 * kLanes) {
    const auto x = load<Shorts>(row + pos);
    largest = larger(largest, x < 0 ? -x : x);
  }
  const Floats peaks =
      reduce(Floats(largest), [&](Floats a, Floats b) { return Floats(larger(Shorts(a), Shorts(b))); });
  const auto pair = Shorts(peaks);
  const int exact = (INT8_MAX << 15) / (pair[0] > pair[1] ? pair[0] : pair[1]);
  const auto multiplier = static_cast<int16_t>(exact < INT16_MAX ? exact : INT16_MAX);
  for (int64_t pos = 0; pos < length; pos += 2 * kLanes) {
    const auto rounded = Halves(multiply_fixed(load<Ints>(row + pos), Ints(Shorts{} + multiplier)));
    store(quantized + pos, __builtin_convertvector(rounded + uint16_t{kDynamicZeroPoint}, HalfBytes));
  }
  return 0x1p15F / static_cast<float>(exact);
}

JITQUANT_KERNEL void winograd_8bit_inputs(const WinogradParams& given, int zero_point,
                                          const Winograd8Rows& given_rows) {
  const WinogradParams params = given;
  const Winograd8Rows rows = given_rows;
  auto* transformed = static_cast<int16_t*>(params.workspace);
  // A constant shows only in the sum of four pixels.
  const Halves offset = Halves{} + static_cast<uint16_t>(4 * zero_point);
  for (int64_t tile = 0; tile < params.tile_count; ++tile) {
    for_each_input_vector<kWinograd8Inputs>(params, params.tiles[tile], [&](int64_t channel, auto read) {
      transform_square<SmallInputTransform>(read, [&](int row, const Halves(&values)[kWinograd8Inputs]) {
        JITQUANT_UNROLL for (int column = 0; column < kWinograd8Inputs; ++column) {
          const int position = row * kWinograd8Inputs + column;
          store(transformed + position * rows.row_stride + channel,
                position == kWinograd8Sum ? values[column] - offset : values[column]);
        }
      });
    });
    for (int position = 0; position < kWinograd8Positions; ++position) {
      const int64_t row = position * params.tile_count + tile;
      rows.scales[row] = quantize_shorts(transformed + position * rows.row_stride, params.inputs,
                                         rows.quantized + row * rows.row_stride);
    }
  }
}

JITQUANT_KERNEL void winograd_8bit_outputs(const WinogradParams& params, const float* products,
                                           int64_t channel, const Epilogue& epilogue) {
  constexpr int kNTile = kNTileVectors * kLanes;
  for (int64_t tile = 0; tile < params.tile_count; ++tile, products += kWinograd8Products * kMaxNTile) {
    for (int first = 0; first < kMaxNTile; first += kNTile) {
      Floats values[kWinograd8Outputs][kWinograd8Outputs][kNTileVectors];
      for (int vector = 0; vector < kNTileVectors; ++vector) {
        const auto product = [&](int index) {
          return load<Floats>(products + index * kMaxNTile + first + vector * kLanes);
        };
        const auto read = [&](int row, int column) {
          const int position = row * kWinograd8Inputs + column;
          return position == kWinograd8Sum ? product(position) + product(kWinograd8Positions)
                                           : product(position);
        };
        transform_square<SmallOutputTransform>(read, [&](int row, const Floats(&sums)[kWinograd8Outputs]) {
          JITQUANT_UNROLL for (int column = 0; column < kWinograd8Outputs; ++column) {
            values[row][column][vector] = sums[column];
          }
        });
      }
      store_tile(values, epilogue, params, params.tiles[tile], channel + first, kNTile);
    }
  }
}

}  // namespace turbo::JITQUANT_ISA
