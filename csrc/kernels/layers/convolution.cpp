// Convolution as a GEMM whose rows are output pixels. Most layers read their input through an indirection
// buffer, and the others copy it with im2col.
#include "layers/convolution.h"

#include <cstring>

#include "layers/gemm_partition.h"

namespace turbo {

namespace {

// A box of output pixels, in every image of the batch, whose windows have the same taps inside the
// input.
struct OutputRegion {
  OutputSegment depth;
  OutputSegment vertical;
  OutputSegment horizontal;
  std::vector<KSegment> k_segments;
  int64_t pixels;
};

// Adjacent taps in a row of the window form one K segment, if their channels are contiguous in the input.
std::vector<KSegment> k_segments_of(const ConvolutionLayer& layer, const OutputSegment& depth,
                                    const OutputSegment& vertical, const OutputSegment& horizontal) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t inputs = shape.merged_group_inputs();
  const bool is_adjacent =
      inputs == layer.x.channels && horizontal.taps.step == 1 && horizontal.tap_distance == 1;
  const int64_t length = is_adjacent ? horizontal.taps.count : 1;
  std::vector<KSegment> k_segments;
  k_segments.reserve(depth.taps.count * vertical.taps.count * horizontal.taps.count);
  for (int64_t z = 0; z < depth.taps.count; ++z) {
    for (int64_t y = 0; y < vertical.taps.count; ++y) {
      const int64_t input_row = z * depth.tap_distance * layer.x.height + y * vertical.tap_distance;
      const int64_t window_row = depth.taps[z] * layer.vertical.taps + vertical.taps[y];
      for (int64_t x = 0; x < horizontal.taps.count; x += length) {
        const int64_t pixel = input_row * layer.x.width + x * horizontal.tap_distance;
        const int64_t tap = window_row * shape.width + horizontal.taps[x];
        k_segments.push_back({pixel * layer.x.channels, static_cast<int>(tap * inputs / kKR),
                              static_cast<int>(length * inputs / kKR), static_cast<int>(tap),
                              static_cast<int>(tap + length)});
      }
    }
  }
  return k_segments;
}

std::vector<OutputRegion> regions_of(const ConvolutionLayer& layer) {
  const std::vector<OutputSegment> rows = segments_of(layer.vertical);
  const std::vector<OutputSegment> columns = segments_of(layer.horizontal);
  std::vector<OutputRegion> regions;
  for (const OutputSegment& depth : segments_of(layer.depth)) {
    for (const OutputSegment& vertical : rows) {
      for (const OutputSegment& horizontal : columns) {
        const int64_t pixels =
            layer.x.batch * depth.outputs.count * vertical.outputs.count * horizontal.outputs.count;
        regions.push_back(
            {depth, vertical, horizontal, k_segments_of(layer, depth, vertical, horizontal), pixels});
      }
    }
  }
  return regions;
}

// Returns whether each output pixel reads only the input pixel with the same index.
bool is_pointwise(const ConvolutionLayer& layer) {
  const auto is_identity = [](const WindowAxis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
  };
  return is_identity(layer.depth) && is_identity(layer.vertical) && is_identity(layer.horizontal);
}

// im2col copies the rows to a buffer in the cache. A layer needs it if its input channels are not whole K
// groups, as with an RGB image, or if it has a gate. AMX needs it too, because its rows must be evenly
// spaced.
bool uses_im2col(const ConvolutionLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  const bool suits_amx = kernels().has_amx && layer.output_pixels() >= kMinAmxRows &&
                         shape.packed_rows_per_block() >= kMinAmxKGroups &&
                         shape.merged_group_outputs() >= 2 * kNR && !layer.vertical.is_transposed &&
                         !layer.horizontal.is_transposed;
  return shape.merged_group_inputs() % kKR != 0 || layer.gate.factors != nullptr ||
         (suits_amx && !is_pointwise(layer));
}

// Collects the output pixels of one partition, and runs a GEMM whenever it has a full block of rows.
class ConvolutionWorker {
 public:
  ConvolutionWorker(const ConvolutionLayer& layer, const GemmPartition& partition)
      : layer_(layer),
        shape_(layer.weights.shape()),
        inputs_(shape_.merged_group_inputs()),
        merged_groups_(shape_.merged_groups()),
        channels_(partition.channels),
        capacity_(partition.block_rows(layer.x.channels)),
        uses_im2col_(uses_im2col(layer)),
        im2col_stride_(padded_row_stride(shape_.taps() * inputs_ + kCopyBytes)),
        gemm_(make_gemm_params(layer.gate.factors == nullptr ? layer.x.qparams : layer.gate.qparams,
                               layer.post_ops)),
        input_rows_(2 * capacity_),
        output_offsets_(capacity_),
        im2col_buffer_(uses_im2col_ ? capacity_ * im2col_stride_ : 0),
        sums_(layer.sums) {
    for (int64_t row = 0; uses_im2col_ && row < capacity_; ++row) {
      input_rows_[capacity_ + row] = &im2col_buffer_[row * im2col_stride_];
    }
  }

  void add(const OutputRegion& region, Range pixels) {
    const OutputSegment& depth = region.depth;
    const OutputSegment& vertical = region.vertical;
    const OutputSegment& horizontal = region.horizontal;
    const ImageView& x = layer_.x;
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t first = rows_;
      const int64_t last = std::min(capacity_, first + pixels.end - pixel);
      int64_t column = pixel % horizontal.outputs.count;
      int64_t row = pixel / horizontal.outputs.count % vertical.outputs.count;
      int64_t slice = pixel / horizontal.outputs.count / vertical.outputs.count % depth.outputs.count;
      int64_t image = pixel / horizontal.outputs.count / vertical.outputs.count / depth.outputs.count;
      while (rows_ < last) {
        const int64_t count = std::min(last - rows_, horizontal.outputs.count - column);
        const int64_t input_slice = image * x.depth + depth.inputs[slice];
        const int64_t output_slice = image * layer_.depth.output + depth.outputs[slice];
        const int64_t input_pixel =
            (input_slice * x.height + vertical.inputs[row]) * x.width + horizontal.inputs[column];
        const int64_t output_pixel =
            (output_slice * layer_.vertical.output + vertical.outputs[row]) * layer_.horizontal.output +
            horizontal.outputs[column];
        add_row({input_pixel * x.channels, count, horizontal.inputs.step * x.channels},
                {output_pixel * shape_.outputs, count, horizontal.outputs.step * shape_.outputs});
        column = 0;
        if (++row == vertical.outputs.count) {
          row = 0;
          slice = slice + 1 == depth.outputs.count ? 0 : slice + 1;
          image += slice == 0 ? 1 : 0;
        }
      }
      m_blocks_.push_back({&input_rows_[first], &output_offsets_[first], static_cast<int>(last - first),
                           region.k_segments.data(), static_cast<int>(region.k_segments.size())});
      m_blocks_.back().row_stride = is_pointwise(layer_) ? x.channels : 0;
      pixel += last - first;
      if (rows_ == capacity_) {
        flush();
      }
    }
  }

  void flush() {
    if (rows_ == 0) {
      return;
    }
    const KSegment whole_row{0, 0, static_cast<int>(shape_.packed_rows_per_block()), 0,
                             static_cast<int>(shape_.taps())};
    MBlock im2col_block{&input_rows_[capacity_], output_offsets_.data(), static_cast<int>(rows_), &whole_row,
                        1};
    im2col_block.row_stride = im2col_stride_;
    GemmParams gemm = gemm_;
    gemm.m_blocks = uses_im2col_ ? &im2col_block : m_blocks_.data();
    gemm.m_block_count = uses_im2col_ ? 1 : static_cast<int>(m_blocks_.size());
    for (int64_t merged_group = 0; merged_group < merged_groups_; ++merged_group) {
      if (uses_im2col_) {
        im2col(merged_group);
      }
      gemm.nr_blocks = layer_.weights.nr_blocks(merged_group, channels_);
      gemm.input_base = uses_im2col_ ? 0 : merged_group * inputs_;
      gemm.output_base = merged_group * (shape_.outputs / merged_groups_) + channels_.begin;
      kernels().gemm_int8(gemm);
      sums_.add(output_offsets_.data(), rows_, {gemm.output_base, gemm.output_base + channels_.size()});
    }
    rows_ = 0;
    m_blocks_.clear();
  }

 private:
  // im2col copies this many bytes at a time, where it is safe to read past the end of a K segment.
  static constexpr int64_t kCopyBytes = 16;

  void add_row(const StridedRange inputs, const StridedRange outputs) {
    const uint8_t* data = layer_.x.data;
    const uint8_t** input_rows = &input_rows_[rows_];
    int64_t* output_offsets = &output_offsets_[rows_];
    for (int64_t index = 0; index < inputs.count; ++index) {
      input_rows[index] = data + inputs[index];
      output_offsets[index] = outputs[index];
    }
    rows_ += inputs.count;
  }

  void im2col(int64_t merged_group) {
    if (layer_.gate.factors != nullptr) {
      return im2col_gated();
    }
    uint8_t* im2col_row = im2col_buffer_.data();
    for (const MBlock& m_block : m_blocks_) {
      im2col_m_block(m_block, merged_group * inputs_, im2col_row);
      im2col_row += m_block.rows * im2col_stride_;
    }
  }

  void im2col_m_block(const MBlock m_block, int64_t channel_offset, uint8_t* im2col_row) const {
    const int64_t inputs = inputs_;
    const int64_t row_stride = im2col_stride_;
    const int64_t length = m_block.k_segment_count == 0
                               ? 0
                               : (m_block.k_segments->end_tap - m_block.k_segments->first_tap) * inputs;
    const bool is_whole = m_block.k_segment_count * length == shape_.taps() * inputs_;
    if (!is_whole) {
      std::memset(im2col_row, layer_.x.qparams.zero_point, m_block.rows * row_stride);
    }
    for (const KSegment* k_segment = m_block.k_segments;
         k_segment != m_block.k_segments + m_block.k_segment_count; ++k_segment) {
      const int64_t offset = k_segment->offset + channel_offset;
      uint8_t* dst = im2col_row + k_segment->first_tap * inputs;
      // The last row has the highest address, so only it is checked. Bytes written past a K segment are
      // overwritten by the next one.
      if (is_whole && length <= 2 * kCopyBytes &&
          layer_.x.end() - m_block.input_rows[m_block.rows - 1] >= offset + length + kCopyBytes) {
        if (length <= kCopyBytes) {
          copy_from_rows(m_block, offset, kCopyBytes, dst, row_stride);
        } else {
          copy_from_rows(m_block, offset, 2 * kCopyBytes, dst, row_stride);
        }
      } else {
        copy_from_rows(m_block, offset, length, dst, row_stride);
      }
    }
  }

  static void copy_from_rows(const MBlock m_block, int64_t offset, int64_t length, uint8_t* dst,
                             int64_t row_stride) {
    for (int row = 0; row < m_block.rows; ++row, dst += row_stride) {
      std::memcpy(dst, m_block.input_rows[row] + offset, length);
    }
  }

  void im2col_gated() {
    const ImageView& x = layer_.x;
    const Epilogue epilogue = make_epilogue({}, {im2col_buffer_.data(), false, layer_.gate.qparams});
    const int64_t first_pixel = (input_rows_[0] - x.data) / x.channels;
    for (int64_t row = 0, count = 0; row < rows_; row += count) {
      const int64_t image = (first_pixel + row) / x.image_pixels();
      count = std::min(rows_, (image + 1) * x.image_pixels() - first_pixel) - row;
      const ElementwiseOperand input{input_rows_[row], false,           false,
                                     x.channels,       x.qparams.scale, x.qparams.zero_point};
      const ElementwiseOperand factors{layer_.gate.factors + image * x.channels, true};
      kernels().elementwise({input, factors, {}, count, x.channels, row * im2col_stride_, im2col_stride_},
                            epilogue);
    }
  }

  const ConvolutionLayer& layer_;
  const WeightShape& shape_;
  const int64_t inputs_;
  const int64_t merged_groups_;
  const Range channels_;
  const int64_t capacity_;
  const bool uses_im2col_;
  const int64_t im2col_stride_;
  const GemmParams gemm_;
  // The first half points into the image, and the second half into the im2col buffer.
  Scratch<const uint8_t*> input_rows_;
  Scratch<int64_t> output_offsets_;
  Scratch<uint8_t> im2col_buffer_;
  ChannelSums::ThreadSums sums_;
  std::vector<MBlock> m_blocks_;
  int64_t rows_ = 0;
};

// The rows of a pointwise layer are evenly spaced, so one indirection buffer serves every block.
void run_pointwise(const ConvolutionLayer& layer, const GemmPartition& partition) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t block_rows = partition.block_rows(shape.inputs);
  const Scratch<const uint8_t*> input_rows(block_rows);
  const Scratch<int64_t> output_offsets(block_rows);
  for (int64_t row = 0; row < std::min(block_rows, partition.rows.size()); ++row) {
    input_rows[row] = layer.x.data + row * shape.inputs;
    output_offsets[row] = row * shape.outputs;
  }
  const KSegment whole_row{0, 0, static_cast<int>(shape.packed_rows_per_block()), 0, 1};
  MBlock m_block{input_rows.data(), output_offsets.data(), 0, &whole_row, 1};
  m_block.row_stride = shape.inputs;
  GemmParams gemm = make_gemm_params(layer.x.qparams, layer.post_ops);
  gemm.m_blocks = &m_block;
  gemm.m_block_count = 1;
  gemm.nr_blocks = layer.weights.nr_blocks(0, partition.channels);
  for (int64_t first = partition.rows.begin; first < partition.rows.end; first += block_rows) {
    m_block.rows = static_cast<int>(std::min(block_rows, partition.rows.end - first));
    gemm.input_base = first * shape.inputs;
    gemm.output_base = first * shape.outputs + partition.channels.begin;
    kernels().gemm_int8(gemm);
  }
}

}  // namespace

void convolve(const ConvolutionLayer& layer) {
  if (layer.output_pixels() == 0) {
    return;
  }
  if (layer.weights.shape().is_depthwise()) {
    convolve_depthwise(layer);
  } else if (!(suits_winograd(layer) && winograd_is_faster(layer) && try_winograd(layer))) {
    convolve_by_gemm(layer);
  }
}

void convolve_by_gemm(const ConvolutionLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  if (is_pointwise(layer) && shape.groups == 1 && !uses_im2col(layer) && layer.sums == nullptr) {
    return for_each_partition(layer.output_pixels(), shape.outputs, shape, false,
                              [&](const GemmPartition& partition) { run_pointwise(layer, partition); });
  }
  const std::vector<OutputRegion> regions = regions_of(layer);
  const auto run_partition = [&](const GemmPartition& partition) {
    ConvolutionWorker worker(layer, partition);
    int64_t before = 0;
    for (const OutputRegion& region : regions) {
      worker.add(region, {std::max<int64_t>(partition.rows.begin - before, 0),
                          std::min(partition.rows.end - before, region.pixels)});
      before += region.pixels;
    }
    worker.flush();
  };
  for_each_partition(layer.output_pixels(), shape.merged_group_outputs(), shape, uses_im2col(layer),
                     run_partition);
}

}  // namespace turbo
