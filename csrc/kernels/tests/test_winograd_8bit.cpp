// Compares the 8-bit form of Winograd's algorithm with its definition by matrices.
#include <numeric>

#include "layers/winograd_8bit.h"
#include "tests/random_weights.h"

namespace turbo::tests {

namespace {

constexpr int kInputMatrix[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
constexpr int kOutputMatrix[2][4] = {{1, 1, 1, 0}, {0, 1, -1, -1}};

// Returns one position of a tile's input, rounded and dequantized.
Doubles rounded_row(const WinogradTiling& tiling, const WinogradTile& tile, int position) {
  const ImageView& x = tiling.x;
  Doubles row(x.channels);
  for (int pixel = 0; pixel < kWinograd8Positions; ++pixel) {
    const int64_t y = tile.input_row + pixel / 4;
    const int64_t column = tile.input_column + pixel % 4;
    const int factor = kInputMatrix[position / 4][pixel / 4] * kInputMatrix[position % 4][pixel % 4];
    for (int64_t channel = 0;
         y >= 0 && y < x.height && column >= 0 && column < x.width && channel < x.channels; ++channel) {
      row[channel] +=
          factor * (tile.image[(y * x.width + column) * x.channels + channel] - x.qparams.zero_point);
    }
  }
  const auto [low, high] = std::minmax_element(row.begin(), row.end());
  const double multiplier = std::floor(0x1p15 * 127 / std::max({127., -*low, *high})) / 0x1p15;
  for (double& value : row) {
    value = std::floor(value * multiplier + .5) / multiplier * x.qparams.scale;
  }
  return row;
}

void add_product(const WinogradTiling& tiling, const WinogradTile& tile, const RandomWeights& weights,
                 int product, Doubles& sums) {
  const int position = product == kWinograd8Positions ? kWinograd8Sum : product;
  const Doubles row = rounded_row(tiling, tile, position);
  for (int64_t output = 0; output < tiling.outputs; ++output) {
    const int64_t index =
        (output / kMaxNTile * kWinograd8Products + product) * kMaxNTile + output % kMaxNTile;
    const double value =
        std::inner_product(row.begin(), row.end(), weights.filter(index), weights.bias(index));
    for (int pixel = 0; pixel < tile.rows * tile.columns; ++pixel) {
      const auto [y, column] = std::div(pixel, tile.columns);
      sums[tile.output_offset + (y * tiling.horizontal.output + column) * tiling.outputs + output] +=
          value * kOutputMatrix[y][position / 4] * kOutputMatrix[column][position % 4];
    }
  }
}

WindowAxis random_axis(Rng& rng, int64_t max_outputs) {
  const int64_t padding = rng.between(0, 2);
  const int64_t output = 2 * padding + rng.between(1, max_outputs);
  return {output + 2 - 2 * padding, output, 3, 1, padding};
}

void winograd_8bit(Rng& rng) {
  // The tiles of a wide image take several blocks.
  const bool is_wide = rng.one_in(8);
  const int64_t inputs = is_wide ? 32 : rng.pick({32, 64, 96});
  const int64_t outputs = is_wide ? 64 : rng.pick({64, 128});
  const WindowAxis vertical = random_axis(rng, 2);
  const WindowAxis horizontal = random_axis(rng, is_wide ? 90 : 4);
  const RandomWeights weights(rng, {8, kWinograd8Products * outputs, inputs});
  const int64_t batch = rng.between(1, 2);
  const int64_t count = batch * vertical.output * horizontal.output * outputs;
  const Buffer x = rng.buffer(batch * vertical.input * horizontal.input * inputs, false);
  const Buffer residual = rng.buffer(count, rng.one_in(3));
  Buffer y = rng.buffer(count, rng.one_in(3));
  const PostOps post_ops{rng.activation(), y.output(), rng.one_in(2) ? residual.input() : InputView{}};
  const ImageView image{x.quantized.data(), x.qparams, batch, vertical.input, horizontal.input, inputs};
  const WinogradTiling tiling{image, vertical, horizontal, outputs, kWinograd8Outputs};
  convolve(Winograd8Layer{tiling, weights.view(), post_ops});

  Doubles expected(count);
  for (int64_t index = 0; index < tiling.tiles() * kWinograd8Products; ++index) {
    add_product(tiling, tiling.tile_at(index / kWinograd8Products), weights,
                static_cast<int>(index % kWinograd8Products), expected);
  }
  for (int64_t index = 0; index < count; ++index) {
    const double other = post_ops.residual.data == nullptr ? 0 : residual.dequantized(index);
    expected[index] = activated(expected[index] + other, post_ops.activation);
  }
  expect_close(y, expected, 1e-4);
}

const Test kTests[] = {{"winograd_8bit", 24, winograd_8bit}};

}  // namespace

}  // namespace turbo::tests
