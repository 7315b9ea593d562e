#include "layers/preactivation.h"

#include "layers/gemm_partition.h"

namespace turbo {

namespace {

// The whole of the preactivation, as one multiply-add and one clamp from quantized values to quantized
// values.
struct Requantization {
  Scratch<float> gain;
  Scratch<float> bias;
  float low;
  float high;

  Requantization(const PreactivatedLayer& layer, int64_t channels) : gain(channels), bias(channels) {
    const float multiplier = 1 / layer.activated.scale;
    const auto quantized = [&](float x) {
      return x * multiplier + static_cast<float>(layer.activated.zero_point);
    };
    const float zero = layer.qparams.scale * static_cast<float>(layer.qparams.zero_point);
    for (int64_t channel = 0; channel < channels; ++channel) {
      gain[channel] = layer.gain[channel] * layer.qparams.scale * multiplier;
      bias[channel] = quantized(layer.bias[channel] - layer.gain[channel] * zero);
    }
    low = std::clamp<float>(quantized(layer.low), 0, UINT8_MAX);
    high = std::clamp<float>(quantized(layer.high), 0, UINT8_MAX);
  }
};

void run_partition(const PreactivatedLayer& layer, const Requantization& requantization,
                   const GemmPartition& partition) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t block_rows = partition.block_rows(shape.inputs);
  const int64_t row_stride = padded_row_stride(shape.inputs);
  const Scratch<uint8_t> block(block_rows * row_stride);
  const Scratch<const uint8_t*> input_rows(block_rows);
  const Scratch<int64_t> output_offsets(block_rows);
  for (int64_t row = 0; row < block_rows; ++row) {
    input_rows[row] = &block[row * row_stride];
    output_offsets[row] = row * shape.outputs;
  }
  const KSegment whole_row{0, 0, static_cast<int>(shape.packed_rows_per_block()), 0, 1};
  MBlock m_block{input_rows.data(), output_offsets.data(), 0, &whole_row, 1};
  m_block.row_stride = row_stride;
  GemmParams gemm = make_gemm_params(layer.activated, layer.post_ops);
  gemm.m_blocks = &m_block;
  gemm.m_block_count = 1;
  gemm.nr_blocks = layer.weights.nr_blocks(0, partition.channels);
  for (int64_t first = partition.rows.begin; first < partition.rows.end; first += block_rows) {
    m_block.rows = static_cast<int>(std::min(block_rows, partition.rows.end - first));
    int64_t channel = 0;
    for (const ChannelPart& part : layer.parts) {
      kernels().requantize_channels({part.data + first * part.channels, m_block.rows, part.channels,
                                     requantization.gain.data() + channel,
                                     requantization.bias.data() + channel, requantization.low,
                                     requantization.high, block.data() + channel, row_stride});
      channel += part.channels;
    }
    gemm.output_base = first * shape.outputs + partition.channels.begin;
    kernels().gemm_int8(gemm);
  }
}

}  // namespace

void convolve(const PreactivatedLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  const Requantization requantization(layer, shape.inputs);
  for_each_partition(layer.pixels, shape.outputs, shape, true, [&](const GemmPartition& partition) {
    run_partition(layer, requantization, partition);
  });
}

}  // namespace turbo
