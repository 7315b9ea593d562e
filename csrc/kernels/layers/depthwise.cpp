// Depthwise convolution for any window. Four rows of the input are interleaved, a few pixels and channels at
// a time, so that one dot-product instruction covers four taps of each channel.
#include <array>

#include "layers/convolution.h"
#include "layers/gemm_partition.h"

namespace turbo {

namespace {

constexpr int64_t kPartChannels = 64;
// This many interleaved K groups for each channel of one part fit in the L1 cache.
constexpr int64_t kBlockKGroups = 80;
constexpr int64_t kMinColumns = 20;

// The size of the blocks that the output is split into, and the layout of a block's interleaved K groups,
// which is [output row, row group, column]. A row group is four rows of the window.
struct DepthwiseBlocking {
  int64_t row_groups;
  int64_t horizontal_k_groups;
  // Adjacent output pixels reuse the same columns of K groups, unless the stride and the dilation leave
  // little overlap.
  bool reuses_columns;
  int64_t pixel_step;
  int64_t k_group_step;
  int64_t width;
  int64_t height;

  explicit DepthwiseBlocking(const ConvolutionLayer& layer)
      : row_groups(layer.weights.shape().vertical_k_groups()),
        horizontal_k_groups(layer.weights.shape().horizontal_k_groups()) {
    const WindowAxis& horizontal = layer.horizontal;
    pixel_step = horizontal.stride;
    k_group_step = horizontal.dilation * (layer.weights.shape().height == 1 ? kKR : 1);
    const int64_t usual = std::min(kMinColumns, horizontal.output);
    reuses_columns = !horizontal.is_transposed && columns_for(usual) <= usual * horizontal_k_groups;
    if (!reuses_columns) {
      pixel_step = horizontal_k_groups;
      k_group_step = 1;
    }
    const int64_t fitting = (kBlockKGroups / row_groups - columns_for(1)) / pixel_step + 1;
    width = balanced_block_size(horizontal.output, std::max(kMinColumns, fitting));
    height = balanced_block_size(layer.vertical.output,
                                 std::max<int64_t>(1, kBlockKGroups / (row_groups * columns())));
  }

  int64_t columns_for(int64_t pixels) const {
    return (pixels - 1) * pixel_step + (horizontal_k_groups - 1) * k_group_step + 1;
  }
  int64_t columns() const { return columns_for(width); }
  int64_t k_groups() const { return height * row_groups * columns(); }
};

class DepthwiseWorker {
 public:
  DepthwiseWorker(const ConvolutionLayer& layer, const DepthwiseBlocking& blocking)
      : layer_(layer),
        blocking_(blocking),
        column_stride_(kKR * std::min(kPartChannels, round_up(layer.x.channels, kNR))),
        gemm_(make_gemm_params(layer.x.qparams, layer.post_ops)),
        padding_(layer.x.channels + kMaxVectorBytes, static_cast<uint8_t>(layer.x.qparams.zero_point)),
        column_offsets_(blocking.columns()),
        interleave_sources_(blocking.k_groups()),
        interleaved_(blocking.k_groups() * column_stride_ + kKR * kMaxVectorBytes),
        input_rows_(blocking.height * blocking.width),
        output_offsets_(blocking.height * blocking.width),
        sums_(layer.sums) {
    for (int64_t row_group = 0; row_group < blocking.row_groups; ++row_group) {
      for (int64_t k_group = 0; k_group < blocking.horizontal_k_groups; ++k_group) {
        const int64_t offset =
            (row_group * blocking.columns() + k_group * blocking.k_group_step) * column_stride_;
        // Padding is read like any other input, so the first K segment cancels the zero point for the whole
        // window.
        k_segments_.push_back(
            {offset, static_cast<int>(k_segments_.size()), 1, 0, k_segments_.empty() ? 1 : 0});
      }
    }
  }

  void run(int64_t slice, Range rows, Range columns) {
    if (columns.begin != located_column_) {
      locate_columns(columns.begin);
    }
    const int64_t k_group_count = locate_k_groups(slice, rows);
    const int64_t pixels = locate_pixels(slice, rows, columns);
    const MBlock m_block{input_rows_.data(), output_offsets_.data(), static_cast<int>(pixels),
                         k_segments_.data(), static_cast<int>(k_segments_.size())};
    GemmParams gemm = gemm_;
    gemm.m_blocks = &m_block;
    gemm.m_block_count = 1;
    const int64_t channels = layer_.x.channels;
    for (int64_t first = 0; first < channels; first += kPartChannels) {
      const Range part{first, std::min(channels, first + kPartChannels)};
      kernels().interleave({interleave_sources_.data(), k_group_count, first, static_cast<int>(part.size()),
                            is_near_end_ ? layer_.x.end() : nullptr, interleaved_.data(), column_stride_});
      gemm.nr_blocks = layer_.weights.nr_blocks(0, part);
      gemm.output_base = first;
      kernels().gemm_depthwise(gemm);
    }
    sums_.add(output_offsets_.data(), pixels, {0, channels});
  }

 private:
  using KGroupOffsets = std::array<int64_t, kKR>;

  // Finds, for each byte of each column's K group, its offset in an input row, or -1 if it is in the padding.
  void locate_columns(int64_t first_pixel) {
    const WindowAxis& horizontal = layer_.horizontal;
    const bool is_one_row = layer_.weights.shape().height == 1;
    for (int64_t column = 0; column < blocking_.columns(); ++column) {
      for (int byte = 0; byte < kKR; ++byte) {
        const int64_t later_taps = is_one_row ? byte : 0;
        int64_t x =
            first_pixel * horizontal.stride - horizontal.padding + column + later_taps * horizontal.dilation;
        if (!blocking_.reuses_columns) {
          const int64_t tap = column % blocking_.horizontal_k_groups * (is_one_row ? kKR : 1) + later_taps;
          x = horizontal.input_index(first_pixel + column / blocking_.horizontal_k_groups, tap);
        }
        column_offsets_[column][byte] = x >= 0 && x < horizontal.input ? x * layer_.x.channels : -1;
      }
    }
    located_column_ = first_pixel;
  }

  // Returns the row of the whole batch that a row of the window reads, or -1 if that is in the padding.
  int64_t input_row(int64_t slice, int64_t row, int64_t window_row) const {
    const WindowAxis& depth = layer_.depth;
    const int64_t z = depth.input_index(slice % depth.output, window_row / layer_.vertical.taps);
    const int64_t y = layer_.vertical.input_index(row, window_row % layer_.vertical.taps);
    return z < 0 || y < 0 ? -1 : (slice / depth.output * depth.input + z) * layer_.x.height + y;
  }

  int64_t locate_k_groups(int64_t slice, Range rows) {
    const ImageView& x = layer_.x;
    const int64_t row_size = x.width * x.channels;
    const uint8_t* padding = padding_.data();
    const KGroupOffsets* offsets = column_offsets_.data();
    const int64_t columns = blocking_.columns();
    InterleaveSources* sources = interleave_sources_.data();
    is_near_end_ = false;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t row_group = 0; row_group < blocking_.row_groups; ++row_group, sources += columns) {
        for (int byte = 0; byte < kKR; ++byte) {
          const int64_t y =
              input_row(slice, row, layer_.weights.shape().height == 1 ? 0 : row_group * kKR + byte);
          if (y < 0) {
            std::for_each(sources, sources + columns,
                          [=](InterleaveSources& k_group) { k_group.pixels[byte] = padding; });
            continue;
          }
          const uint8_t* start = x.data + y * row_size;
          is_near_end_ |= x.end() - start < row_size + kMaxVectorBytes;
#pragma GCC unroll 4
          for (int64_t column = 0; column < columns; ++column) {
            const int64_t offset = offsets[column][byte];
            sources[column].pixels[byte] = offset < 0 ? padding : start + offset;
          }
        }
      }
    }
    return sources - interleave_sources_.data();
  }

  int64_t locate_pixels(int64_t slice, Range rows, Range columns) {
    const int64_t channels = layer_.x.channels;
    const int64_t step = blocking_.pixel_step * column_stride_;
    const uint8_t** input_rows = input_rows_.data();
    int64_t* output_offsets = output_offsets_.data();
    int64_t pixel = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint8_t* k_groups =
          &interleaved_[(row - rows.begin) * blocking_.row_groups * blocking_.columns() * column_stride_];
      const int64_t first = (slice * layer_.vertical.output + row) * layer_.horizontal.output + columns.begin;
      for (int64_t column = 0; column < columns.size(); ++column, ++pixel) {
        input_rows[pixel] = k_groups + column * step;
        output_offsets[pixel] = (first + column) * channels;
      }
    }
    return pixel;
  }

  const ConvolutionLayer& layer_;
  const DepthwiseBlocking& blocking_;
  const int64_t column_stride_;
  const GemmParams gemm_;
  // This is one pixel of zero points, which is read in place of all padding.
  const std::vector<uint8_t> padding_;
  std::vector<KSegment> k_segments_;
  Scratch<KGroupOffsets> column_offsets_;
  Scratch<InterleaveSources> interleave_sources_;
  Scratch<uint8_t> interleaved_;
  Scratch<const uint8_t*> input_rows_;
  Scratch<int64_t> output_offsets_;
  ChannelSums::ThreadSums sums_;
  int64_t located_column_ = -1;
  bool is_near_end_ = false;
};

void convolve_with_channels_repeated(ConvolutionLayer layer, int64_t multiplier) {
  const int64_t count = layer.x.pixels() * layer.x.channels;
  const Scratch<uint8_t> repeated(count * multiplier);
  const uint8_t* quantized = layer.x.data;
  uint8_t* copies = repeated.data();
  for (int64_t copy = 0; copy < multiplier; ++copy) {
    for (int64_t index = 0; index < count; ++index) {
      copies[index * multiplier + copy] = quantized[index];
    }
  }
  layer.x.data = copies;
  layer.x.channels *= multiplier;
  convolve_depthwise(layer);
}

}  // namespace

void convolve_depthwise(const ConvolutionLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  if (shape.outputs != layer.x.channels) {
    return convolve_with_channels_repeated(layer, shape.outputs / layer.x.channels);
  }
  if (try_depthwise_sliding(layer)) {
    return;
  }
  const DepthwiseBlocking blocking(layer);
  const int64_t height = layer.vertical.output;
  const int64_t all_rows = layer.output_slices() * height;
  const int64_t column_blocks = divide_up(layer.horizontal.output, blocking.width);
  const int64_t blocks = std::max(all_rows / blocking.height, column_blocks);
  parallel_run_with_stealing(gemm_cycles(layer.output_pixels(), shape), blocks, [&](Shard shard) {
    const bool splits_rows = all_rows >= column_blocks;
    const Range rows = (splits_rows ? shard : Shard{}).range_of(all_rows);
    const Range own_blocks = (splits_rows ? Shard{} : shard).range_of(column_blocks);
    DepthwiseWorker worker(layer, blocking);
    for (int64_t column_block = own_blocks.begin; column_block < own_blocks.end; ++column_block) {
      const Range columns{column_block * blocking.width,
                          std::min(layer.horizontal.output, (column_block + 1) * blocking.width)};
      for (int64_t row = rows.begin, count = 0; row < rows.end; row += count) {
        count = std::min({blocking.height, rows.end - row, height - row % height});
        worker.run(row / height, {row % height, row % height + count}, columns);
      }
    }
  });
}

}  // namespace turbo
