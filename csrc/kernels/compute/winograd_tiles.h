// Reads, transforms and writes the tiles of either form of Winograd's algorithm.
#pragma once

#include "compute/epilogue.h"

namespace turbo::JITQUANT_ISA {

// Calls `visit(channel, read)` for each vector of input channels. `read(row, column)` returns those channels
// of one of the tile's pixels in 16 bits, with zeros past the last channel.
template <int kSize, class Visit>
JITQUANT_INLINE void for_each_input_vector(const WinogradParams& params, const WinogradTile& tile,
                                           Visit visit) {
  for (int64_t slice = 0; slice < params.slices; ++slice) {
    const uint8_t* pixels[kSize][kSize];
    const auto is_within = [](int64_t index, int64_t size) {
      return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
    };
    const int64_t z = tile.input_slice + slice;
    for_each_in_tile<kSize, kSize>([&](int row, int column) {
      const int64_t y = tile.input_row + row;
      const int64_t x = tile.input_column + column;
      const bool is_inside =
          is_within(z, params.depth) && is_within(y, params.height) && is_within(x, params.width);
      pixels[row][column] = is_inside
                                ? tile.image + ((z * params.height + y) * params.width + x) * params.inputs
                                : params.padding;
    });
    for_each_vector(params.inputs / 2, [&](int64_t pair, int pairs) {
      visit(slice * params.inputs + 2 * pair, [&](int row, int column) {
        const uint8_t* src = pixels[row][column] + 2 * pair;
        if (pairs == kLanes) {
          return Halves(widen_u8_to_pairs(src));
        }
        const Bytes bytes = load_bytes(src, 2 * pairs);
        return Halves(widen_u8_to_pairs(reinterpret_cast<const uint8_t*>(&bytes)));
      });
    });
  }
}

// Transforms a square along both axes. It reads `read(row, column)`, and calls `write(row, values)`.
template <class Transform, class Read, class Write>
JITQUANT_INLINE void transform_square(Read read, Write write) {
  using Vector = decltype(read(0, 0));
  Vector halfway[Transform::kTo][Transform::kFrom];
  JITQUANT_UNROLL for (int column = 0; column < Transform::kFrom; ++column) {
    Vector from[Transform::kFrom];
    Vector to[Transform::kTo];
    JITQUANT_UNROLL for (int row = 0; row < Transform::kFrom; ++row) { from[row] = read(row, column); }
    Transform::apply(from, to);
    JITQUANT_UNROLL for (int row = 0; row < Transform::kTo; ++row) { halfway[row][column] = to[row]; }
  }
  JITQUANT_UNROLL for (int row = 0; row < Transform::kTo; ++row) {
    Vector to[Transform::kTo];
    Transform::apply(halfway[row], to);
    write(row, to);
  }
}

// Applies the epilogue to `columns` channels of a tile's output pixels, from `output_base` on.
template <int kSize, int kVectors>
JITQUANT_INLINE void store_tile(Floats (&values)[kSize][kSize][kVectors], const Epilogue& epilogue,
                                const WinogradParams& params, const WinogradTile& tile, int64_t output_base,
                                int columns) {
  const bool spills = !epilogue_fits_in_registers(epilogue, columns);
  int64_t offsets[kSize][kSize];
  for (int row = 0; row < tile.rows; ++row) {
    JITQUANT_UNROLL for (int column = 0; column < kSize; ++column) {
      offsets[row][column] = tile.output_offset + (row * params.output_width + column) * params.outputs;
    }
    // A pixel past the edge repeats the row's first, so that every row has one shape.
    for (int column = tile.columns; column < kSize; ++column) {
      offsets[row][column] = offsets[row][0];
      std::memcpy(values[row][column], values[row][0], sizeof values[row][0]);
    }
    if (!spills) {
      Floats in_registers[kSize][kVectors];
      for_each_in_tile<kSize, kVectors>(
          [&](int column, int vector) { in_registers[column][vector] = values[row][column][vector]; });
      apply_epilogue_in_registers(in_registers, epilogue, {offsets[row], output_base, columns});
    }
  }
  if (spills) {
    apply_epilogue_spilled({reinterpret_cast<Floats*>(values), int64_t{tile.rows} * kSize, columns,
                            reinterpret_cast<const int64_t*>(offsets), output_base},
                           epilogue);
  }
}

}  // namespace turbo::JITQUANT_ISA
