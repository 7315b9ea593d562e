#include "layers/winograd_8bit.h"

#include "layers/gemm_partition.h"

namespace turbo {

namespace {

// The products of this many tiles and one N tile stay in the L2 cache.
constexpr int64_t kMaxBlockTiles = 64;

class Worker {
 public:
  Worker(const Winograd8Layer& layer, int64_t capacity)
      : layer_(layer),
        row_stride_(padded_row_stride(layer.tiling.x.channels)),
        whole_row_{0, 0, static_cast<int>(layer.tiling.x.channels / kKR), 0, 1},
        transformed_(kWinograd8Positions * row_stride_),
        quantized_(kWinograd8Positions * capacity * row_stride_ + kMaxVectorBytes),
        scales_(kWinograd8Positions * capacity),
        products_(capacity * kWinograd8Products * kMaxNTile),
        input_rows_(kWinograd8Positions * capacity),
        output_offsets_(capacity),
        gemm_workspace_(gemm_workspace_bytes(capacity, whole_row_.k_groups)),
        whole_layer_(make_gemm_params(layer.tiling.x.qparams, layer.post_ops)) {
    for (int64_t row = 0; row < kWinograd8Positions * capacity; ++row) {
      input_rows_[row] = &quantized_[row * row_stride_];
    }
    for (int64_t tile = 0; tile < capacity; ++tile) {
      output_offsets_[tile] = tile * kWinograd8Products * kMaxNTile;
    }
  }

  void* workspace() const { return transformed_.data(); }

  void run(const WinogradParams& block, Range channels) const {
    kernels().winograd_8bit_inputs(block, whole_layer_.zero_point,
                                   {quantized_.data(), row_stride_, scales_.data()});
    MBlock m_block{input_rows_.data(), output_offsets_.data(), static_cast<int>(block.tile_count),
                   &whole_row_, 1};
    m_block.row_stride = row_stride_;
    m_block.workspace = gemm_workspace_.data();
    GemmParams gemm = whole_layer_;
    gemm.m_blocks = &m_block;
    gemm.m_block_count = 1;
    gemm.zero_point = kDynamicZeroPoint;
    gemm.epilogue = make_epilogue({}, {products_.data(), true, {}});
    for (int64_t channel = channels.begin; channel < channels.end; channel += kMaxNTile) {
      for (int product = 0; product < kWinograd8Products; ++product) {
        const int position = product == kWinograd8Positions ? kWinograd8Sum : product;
        const int64_t first = channel * kWinograd8Products + product * kMaxNTile;
        m_block.input_rows = &input_rows_[position * block.tile_count];
        m_block.row_scales = &scales_[position * block.tile_count];
        gemm.nr_blocks = layer_.weights.nr_blocks(0, {first, first + kMaxNTile});
        gemm.output_base = product * kMaxNTile;
        // Each output has this product once.
        gemm.bias_addend = product == kWinograd8Sum ? whole_layer_.bias_addend : 0;
        kernels().gemm_int8(gemm);
      }
      kernels().winograd_8bit_outputs(block, products_.data(), channel, whole_layer_.epilogue);
    }
  }

 private:
  const Winograd8Layer& layer_;
  const int64_t row_stride_;
  const KSegment whole_row_;
  const Scratch<int16_t> transformed_;
  const Scratch<uint8_t> quantized_;
  const Scratch<float> scales_;
  const Scratch<float> products_;
  const Scratch<const uint8_t*> input_rows_;
  const Scratch<int64_t> output_offsets_;
  const Scratch<uint8_t> gemm_workspace_;
  const GemmParams whole_layer_;
};

}  // namespace

void convolve(const Winograd8Layer& layer) {
  const WinogradTiling& tiling = layer.tiling;
  const int64_t tiles = tiling.tiles();
  // With few tiles, reading the weights takes longer than transforming the input does.
  const bool splits_channels = tiles <= kMaxBlockTiles && tiling.outputs > kMaxNTile;
  const int64_t max_partitions = splits_channels ? 1 : tiles / kMaxBlockTiles;
  parallel_run_with_stealing(gemm_cycles(tiles, layer.weights.shape()), max_partitions, [&](Shard shard) {
    const Range own_tiles = (splits_channels ? Shard{} : shard).range_of(tiles);
    const Range channels = (splits_channels ? shard : Shard{}).range_of(tiling.outputs, kMaxNTile);
    if (own_tiles.size() > 0 && channels.size() > 0) {
      const int64_t block_tiles = balanced_block_size(own_tiles.size(), kMaxBlockTiles);
      const Worker worker(layer, block_tiles);
      tiling.for_each_block(own_tiles, block_tiles, worker.workspace(),
                            [&](const WinogradParams& block) { worker.run(block, channels); });
    }
  });
}

}  // namespace turbo
