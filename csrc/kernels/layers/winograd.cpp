// Chooses the convolutions that run by Winograd's algorithm, and splits them into blocks of tiles.
#include <cstring>

#include "layers/convolution.h"
#include "layers/gemm_partition.h"

namespace turbo {

namespace {

// The output transform multiplies a sum by up to 2^6 more than it can divide by modulo 2^32, so a sum must be
// under 2^25 in magnitude. A centred input is at most 2^7, which leaves this for a filter's sum of
// magnitudes.
constexpr int64_t kFilterNormLimit = int64_t{1} << 18;

int64_t tiles_along(const WindowAxis& axis) { return divide_up(axis.output, kWinogradOutputs); }

int64_t tile_count(const ConvolutionLayer& layer) {
  return layer.x.batch * tiles_along(layer.vertical) * tiles_along(layer.horizontal);
}

// The weights are transformed again for each block, so a block has many tiles even if they leave the L2
// cache.
int64_t max_block_tiles(int64_t inputs) { return std::clamp<int64_t>(4096 / inputs, 56, 96); }

// Returns the taps that are inside the input, over all the outputs.
int64_t inside_taps(const WindowAxis& axis) {
  int64_t count = 0;
  for (const OutputSegment& segment : segments_of(axis)) {
    count += segment.outputs.count * segment.taps.count;
  }
  return count;
}

bool has_exact_sums(const ConvolutionLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  return shape.filter_size() * 128 < kFilterNormLimit ||
         kernels().largest_filter_norm(layer.weights.nr_blocks(0, {0, shape.outputs})) < kFilterNormLimit;
}

WinogradTile tile_at(const ConvolutionLayer& layer, int64_t index) {
  const ImageView& x = layer.x;
  const int64_t column = index % tiles_along(layer.horizontal) * kWinogradOutputs;
  index /= tiles_along(layer.horizontal);
  const int64_t row = index % tiles_along(layer.vertical) * kWinogradOutputs;
  const int64_t image = index / tiles_along(layer.vertical);
  const int64_t pixel = (image * layer.vertical.output + row) * layer.horizontal.output + column;
  return {x.data + image * x.height * x.width * x.channels,
          row - layer.vertical.padding,
          column - layer.horizontal.padding,
          pixel * layer.weights.shape().outputs,
          static_cast<int>(std::min<int64_t>(kWinogradOutputs, layer.vertical.output - row)),
          static_cast<int>(std::min<int64_t>(kWinogradOutputs, layer.horizontal.output - column))};
}

void run_partition(const ConvolutionLayer& layer, Range tiles, Range channels) {
  const ImageView& x = layer.x;
  const int64_t block_tiles = balanced_block_size(tiles.size(), max_block_tiles(x.channels));
  const Scratch<WinogradTile> block(block_tiles);
  const Scratch<uint8_t> padding(x.channels);
  const Scratch<uint8_t> workspace(winograd_workspace_bytes(block_tiles, x.channels));
  std::memset(padding.data(), x.qparams.zero_point, x.channels);
  GemmParams gemm = make_gemm_params(x.qparams, layer.post_ops);
  gemm.nr_blocks = layer.weights.nr_blocks(0, channels);
  gemm.output_base = channels.begin;
  for (int64_t first = tiles.begin; first < tiles.end; first += block_tiles) {
    const int64_t count = std::min(block_tiles, tiles.end - first);
    for (int64_t index = 0; index < count; ++index) {
      block[index] = tile_at(layer, first + index);
    }
    kernels().winograd(gemm, {block.data(), count, x.height, x.width, x.channels, layer.horizontal.output,
                              layer.weights.shape().outputs, padding.data(), workspace.data()});
  }
}

}  // namespace

bool winograd_is_faster(const ConvolutionLayer& layer) {
  // The times are in 16-bit dot products, for one vector of output channels. They were measured on a Zen 5.
  constexpr int64_t kOutputTransform = 250;
  constexpr int64_t kInputTransform = 260;
  constexpr int64_t kWeightTransform = 100;
  const WeightShape& shape = layer.weights.shape();
  const int64_t tiles = tile_count(layer);
  const int64_t tile_time = kWinogradPositions * shape.inputs / 2 + kOutputTransform +
                            kInputTransform * round_up(shape.inputs, kMaxVectorBytes / 2) / shape.outputs;
  const int64_t weight_time =
      divide_up(tiles, max_block_tiles(shape.inputs)) * kWeightTransform * shape.inputs;
  const int64_t taps = layer.x.batch * inside_taps(layer.vertical) * inside_taps(layer.horizontal);
  const int64_t k_groups = taps * (shape.inputs / kKR);
  return static_cast<float>(tiles * tile_time + weight_time) <
         static_cast<float>(k_groups) * kernels().dot4_time;
}

bool suits_winograd(const ConvolutionLayer& layer) {
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && !axis.is_transposed;
  };
  const WeightShape& shape = layer.weights.shape();
  return is_plain(layer.vertical) && is_plain(layer.horizontal) && shape.groups == 1 &&
         shape.inputs % kKR == 0 && layer.sums == nullptr;
}

bool try_winograd(const ConvolutionLayer& layer) {
  if (!has_exact_sums(layer)) {
    return false;
  }
  const WeightShape& shape = layer.weights.shape();
  const int64_t tiles = tile_count(layer);
  // Each thread transforms all of the operand that is not split, and a weight costs less than a pixel does.
  const bool splits_channels = tiles < shape.outputs / 4 && shape.outputs >= 2 * kMaxNTile;
  const int64_t max_partitions = splits_channels ? 1 : tiles / max_block_tiles(shape.inputs);
  parallel_run_with_stealing(gemm_cycles(layer.output_pixels(), shape) / 2, max_partitions, [&](Shard shard) {
    const Range own_tiles = (splits_channels ? Shard{} : shard).range_of(tiles);
    const Range channels = (splits_channels ? shard : Shard{}).range_of(shape.outputs, 2 * kNR);
    if (own_tiles.size() > 0 && channels.size() > 0) {
      run_partition(layer, own_tiles, channels);
    }
  });
  return true;
}

}  // namespace turbo
