// Chooses the convolutions that run by the exact form of Winograd's algorithm, and splits them among threads.
#include "layers/convolution.h"
#include "layers/gemm_partition.h"
#include "layers/winograd_tiling.h"

namespace turbo {

namespace {

// The output transform multiplies a sum by up to 2^6 more than it can divide by modulo 2^32, so a sum must be
// under 2^25 in magnitude. A centred input is at most 2^7, which leaves this for a filter's sum of
// magnitudes.
constexpr int64_t kFilterNormLimit = int64_t{1} << 18;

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

// The slices that a window covers count as more channels.
int64_t inputs_of(const ConvolutionLayer& layer) { return layer.depth.taps * layer.x.channels; }

bool has_exact_sums(const ConvolutionLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  return shape.filter_size() * 128 < kFilterNormLimit ||
         kernels().largest_filter_norm(layer.weights.nr_blocks(0, {0, shape.outputs})) < kFilterNormLimit;
}

void run_partition(const ConvolutionLayer& layer, const WinogradTiling& tiling, Range tiles, Range channels) {
  const int64_t block_tiles = balanced_block_size(tiles.size(), max_block_tiles(inputs_of(layer)));
  const Scratch<uint8_t> workspace(winograd_workspace_bytes(block_tiles, inputs_of(layer)));
  GemmParams gemm = make_gemm_params(layer.x.qparams, layer.post_ops);
  gemm.nr_blocks = layer.weights.nr_blocks(0, channels);
  gemm.output_base = channels.begin;
  tiling.for_each_block(tiles, block_tiles, workspace.data(),
                        [&](const WinogradParams& block) { kernels().winograd(gemm, block); });
}

WinogradTiling tiling_of(const ConvolutionLayer& layer) {
  return {layer.x,          layer.vertical, layer.horizontal, layer.weights.shape().outputs,
          kWinogradOutputs, layer.depth};
}

}  // namespace

bool winograd_is_faster(const ConvolutionLayer& layer) {
  // The times are in 16-bit dot products, for one vector of output channels. They were measured on a Zen 5.
  constexpr int64_t kOutputTransform = 250;
  constexpr int64_t kInputTransform = 260;
  constexpr int64_t kWeightTransform = 100;
  const WeightShape& shape = layer.weights.shape();
  const int64_t tiles = tiling_of(layer).tiles();
  const int64_t tile_time =
      kWinogradPositions * inputs_of(layer) / 2 + kOutputTransform +
      kInputTransform * layer.depth.taps * round_up(shape.inputs, kMaxVectorBytes / 2) / shape.outputs;
  const int64_t weight_time =
      divide_up(tiles, max_block_tiles(inputs_of(layer))) * kWeightTransform * inputs_of(layer);
  const int64_t taps =
      layer.x.batch * inside_taps(layer.depth) * inside_taps(layer.vertical) * inside_taps(layer.horizontal);
  const int64_t k_groups = taps * (shape.inputs / kKR);
  // A GEMM with one NR block waits for its loads.
  const float slowdown = shape.outputs <= kNR ? 1.3F : 1;
  return static_cast<float>(tiles * tile_time + weight_time) <
         static_cast<float>(k_groups) * kernels().dot4_time * slowdown;
}

bool suits_winograd(const ConvolutionLayer& layer) {
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && !axis.is_transposed;
  };
  const WeightShape& shape = layer.weights.shape();
  // No vector of a later slice may cross the end of a chunk.
  constexpr int64_t kVectorInputs = kMaxVectorBytes / 2;
  const bool fits_chunks = layer.depth.taps == 1 || shape.inputs % kVectorInputs == 0 ||
                           inputs_of(layer) + kVectorInputs <= kWinogradChunk;
  const bool is_plain_depth = layer.depth.dilation == 1 && !layer.depth.is_transposed && fits_chunks;
  return is_plain_depth && is_plain(layer.vertical) && is_plain(layer.horizontal) && shape.groups == 1 &&
         shape.inputs % kKR == 0 && layer.sums == nullptr;
}

bool try_winograd(const ConvolutionLayer& layer) {
  if (!has_exact_sums(layer)) {
    return false;
  }
  const WeightShape& shape = layer.weights.shape();
  const WinogradTiling tiling = tiling_of(layer);
  const int64_t tiles = tiling.tiles();
  // Each thread transforms all of the operand that is not split, and a weight costs less than a pixel does.
  const bool splits_channels = tiles < shape.outputs / 4 && shape.outputs >= 2 * kMaxNTile;
  const int64_t max_partitions = splits_channels ? 1 : tiles / max_block_tiles(inputs_of(layer));
  parallel_run_with_stealing(gemm_cycles(layer.output_pixels(), shape) / 2, max_partitions, [&](Shard shard) {
    const Range own_tiles = (splits_channels ? Shard{} : shard).range_of(tiles);
    const Range channels = (splits_channels ? shard : Shard{}).range_of(shape.outputs, 2 * kNR);
    if (own_tiles.size() > 0 && channels.size() > 0) {
      run_partition(layer, tiling, own_tiles, channels);
    }
  });
  return true;
}

}  // namespace turbo
