// Depthwise convolution by any window. Four rows of the input are interleaved, a few pixels and channels at a
// time, so that one dot product takes four taps of each channel.
#include <array>

#include "layers/convolution.h"
#include "layers/sharing.h"

namespace turbo {

namespace {

constexpr int64_t kSliceChannels = 64;
// The quads of this many pixels of one slice stay in the nearest cache.
constexpr int64_t kBlockQuads = 80;
constexpr int64_t kLeastColumns = 20;

// How the output is cut into blocks, and where a block's quads lie: by row, by plane, and then by column.
// A plane is four rows of the window.
struct Blocking {
  int64_t planes;
  int64_t quads_across;
  // Neighbouring pixels use the same columns of quads, unless strides and dilations leave little to share.
  bool shares_columns;
  int64_t pixel_step;
  int64_t quad_step;
  int64_t width;
  int64_t height;

  explicit Blocking(const Convolution& layer)
      : planes(layer.weights.shape().quads_down()), quads_across(layer.weights.shape().quads_across()) {
    const Axis& across = layer.across;
    pixel_step = across.stride;
    quad_step = across.dilation * (layer.down.taps == 1 ? kQuad : 1);
    const int64_t usual = std::min(kLeastColumns, across.output);
    shares_columns = !across.is_transposed && columns_for(usual) <= usual * quads_across;
    if (!shares_columns) {
      pixel_step = quads_across;
      quad_step = 1;
    }
    const int64_t fitting = (kBlockQuads / planes - columns_for(1)) / pixel_step + 1;
    width = even_part(across.output, std::max(kLeastColumns, fitting));
    height = even_part(layer.down.output, std::max<int64_t>(1, kBlockQuads / (planes * columns())));
  }

  int64_t columns_for(int64_t pixels) const {
    return (pixels - 1) * pixel_step + (quads_across - 1) * quad_step + 1;
  }
  int64_t columns() const { return columns_for(width); }
  int64_t quads() const { return height * planes * columns(); }
};

class Worker {
 public:
  Worker(const Convolution& layer, const Blocking& blocking)
      : layer_(layer),
        blocking_(blocking),
        pitch_(kQuad * std::min(kSliceChannels, round_up(layer.x.channels, kPanel))),
        product_(product_of(layer.x.grid, layer.tail)),
        padding_(layer.x.channels + kWidestVector, static_cast<uint8_t>(layer.x.grid.zero_point)),
        column_offsets_(blocking.columns()),
        quad_sources_(blocking.quads()),
        quads_(blocking.quads() * pitch_ + kQuad * kWidestVector),
        sources_(blocking.height * blocking.width),
        targets_(blocking.height * blocking.width),
        sums_(layer.sums) {
    for (int64_t plane = 0; plane < blocking.planes; ++plane) {
      for (int64_t quad = 0; quad < blocking.quads_across; ++quad) {
        const int64_t offset = (plane * blocking.columns() + quad * blocking.quad_step) * pitch_;
        // Padding is read like any level, so the first run stands for the whole window.
        runs_.push_back({offset, static_cast<int>(runs_.size()), 1, 0, runs_.empty() ? 1 : 0});
      }
    }
  }

  void run(int64_t image, Range rows, Range columns) {
    if (columns.begin != located_column_) {
      locate_columns(columns.begin);
    }
    const int64_t quad_count = locate_quads(image, rows);
    const int64_t pixels = locate_pixels(image, rows, columns);
    const Span span{sources_.data(), targets_.data(), static_cast<int>(pixels), runs_.data(),
                    static_cast<int>(runs_.size())};
    Product product = product_;
    product.spans = &span;
    product.span_count = 1;
    const int64_t channels = layer_.x.channels;
    for (int64_t first = 0; first < channels; first += kSliceChannels) {
      const Range slice{first, std::min(channels, first + kSliceChannels)};
      kernels().interleave({quad_sources_.data(), quad_count, first, static_cast<int>(slice.size()),
                            is_near_end_ ? layer_.x.end() : nullptr, quads_.data(), pitch_});
      product.panels = layer_.weights.panels(0, slice);
      product.target_shift = first;
      kernels().multiply_depthwise(product);
    }
    sums_.add(targets_.data(), pixels, {0, channels});
  }

 private:
  using Lanes = std::array<int64_t, kQuad>;

  // Where each byte of each column's quads is in a row of the input, or -1.
  void locate_columns(int64_t first_pixel) {
    const Axis& across = layer_.across;
    const bool is_one_row = layer_.down.taps == 1;
    for (int64_t column = 0; column < blocking_.columns(); ++column) {
      for (int lane = 0; lane < kQuad; ++lane) {
        const int64_t later_taps = is_one_row ? lane : 0;
        int64_t x = first_pixel * across.stride - across.padding + column + later_taps * across.dilation;
        if (!blocking_.shares_columns) {
          const int64_t tap = column % blocking_.quads_across * (is_one_row ? kQuad : 1) + later_taps;
          x = across.source(first_pixel + column / blocking_.quads_across, tap);
        }
        column_offsets_[column][lane] = x >= 0 && x < across.input ? x * layer_.x.channels : -1;
      }
    }
    located_column_ = first_pixel;
  }

  int64_t locate_quads(int64_t image, Range rows) {
    const Image& x = layer_.x;
    const int64_t row_size = x.width * x.channels;
    const uint8_t* padding = padding_.data();
    const Lanes* offsets = column_offsets_.data();
    const int64_t columns = blocking_.columns();
    QuadSources* sources = quad_sources_.data();
    is_near_end_ = false;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t plane = 0; plane < blocking_.planes; ++plane, sources += columns) {
        for (int lane = 0; lane < kQuad; ++lane) {
          const int64_t y = layer_.down.source(row, layer_.down.taps == 1 ? 0 : plane * kQuad + lane);
          if (y < 0) {
            std::for_each(sources, sources + columns,
                          [=](QuadSources& quad) { quad.pixels[lane] = padding; });
            continue;
          }
          const uint8_t* start = x.levels + (image * x.height + y) * row_size;
          is_near_end_ |= x.end() - start < row_size + kWidestVector;
#pragma GCC unroll 4
          for (int64_t column = 0; column < columns; ++column) {
            const int64_t offset = offsets[column][lane];
            sources[column].pixels[lane] = offset < 0 ? padding : start + offset;
          }
        }
      }
    }
    return sources - quad_sources_.data();
  }

  int64_t locate_pixels(int64_t image, Range rows, Range columns) {
    const int64_t channels = layer_.x.channels;
    const int64_t step = blocking_.pixel_step * pitch_;
    const uint8_t** sources = sources_.data();
    int64_t* targets = targets_.data();
    int64_t pixel = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint8_t* quads = &quads_[(row - rows.begin) * blocking_.planes * blocking_.columns() * pitch_];
      const int64_t first = (image * layer_.down.output + row) * layer_.across.output + columns.begin;
      for (int64_t column = 0; column < columns.size(); ++column, ++pixel) {
        sources[pixel] = quads + column * step;
        targets[pixel] = (first + column) * channels;
      }
    }
    return pixel;
  }

  const Convolution& layer_;
  const Blocking& blocking_;
  const int64_t pitch_;
  const Product product_;
  // One pixel, which stands for all the padding.
  const std::vector<uint8_t> padding_;
  std::vector<Run> runs_;
  Scratch<Lanes> column_offsets_;
  Scratch<QuadSources> quad_sources_;
  Scratch<uint8_t> quads_;
  Scratch<const uint8_t*> sources_;
  Scratch<int64_t> targets_;
  ChannelSums::Share sums_;
  int64_t located_column_ = -1;
  bool is_near_end_ = false;
};

void convolve_with_channels_repeated(Convolution layer, int64_t times) {
  const int64_t count = layer.x.pixels() * layer.x.channels;
  const Scratch<uint8_t> repeated(count * times);
  const uint8_t* levels = layer.x.levels;
  uint8_t* copies = repeated.data();
  for (int64_t copy = 0; copy < times; ++copy) {
    for (int64_t index = 0; index < count; ++index) {
      copies[index * times + copy] = levels[index];
    }
  }
  layer.x.levels = copies;
  layer.x.channels *= times;
  convolve_depthwise(layer);
}

}  // namespace

void convolve_depthwise(const Convolution& layer) {
  const WeightShape& shape = layer.weights.shape();
  if (shape.outputs != layer.x.channels) {
    return convolve_with_channels_repeated(layer, shape.outputs / layer.x.channels);
  }
  if (convolve_by_sliding(layer)) {
    return;
  }
  const Blocking blocking(layer);
  const int64_t height = layer.down.output;
  const int64_t all_rows = layer.x.batch * height;
  const int64_t strips = divide_up(layer.across.output, blocking.width);
  const int64_t blocks = std::max(all_rows / blocking.height, strips);
  in_pieces(product_cycles(layer.output_pixels(), shape), blocks, [&](Share share) {
    const bool shares_rows = all_rows >= strips;
    const Range rows = (shares_rows ? share : Share{}).of(all_rows);
    const Range own_strips = (shares_rows ? Share{} : share).of(strips);
    Worker worker(layer, blocking);
    for (int64_t strip = own_strips.begin; strip < own_strips.end; ++strip) {
      const Range columns{strip * blocking.width,
                          std::min(layer.across.output, (strip + 1) * blocking.width)};
      for (int64_t row = rows.begin, count = 0; row < rows.end; row += count) {
        count = std::min({blocking.height, rows.end - row, height - row % height});
        worker.run(row / height, {row % height, row % height + count}, columns);
      }
    }
  });
}

}  // namespace turbo
