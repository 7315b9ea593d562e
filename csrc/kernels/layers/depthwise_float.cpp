// A few channels at a time, the input passes through a ring of float rows that stays in the cache. The
// output is cut into strips of columns, and each strip into bands of rows, which one call of the kernel
// computes.
#include "layers/depthwise_float.h"

#include <cstring>

#include "layers/gemm_partition.h"

namespace turbo {

namespace {

// A band has about this many input pixels, unless one row has more.
constexpr int64_t kBandPixels = 56;

// The cuts depend only on the shapes, so that a mean does not depend on the batch or on the threads.
struct Tiling {
  int64_t strip_width;
  int64_t band_height;
  int64_t strips;
  int64_t bands;

  explicit Tiling(const FloatDepthwiseLayer& layer)
      : strip_width(balanced_block_size(layer.horizontal.output, kMaxDepthwisePixels)),
        band_height(balanced_block_size(
            layer.vertical.output, std::max<int64_t>(1, kBandPixels / (strip_width * layer.horizontal.stride *
                                                                       layer.vertical.stride)))),
        strips(divide_up(layer.horizontal.output, strip_width)),
        bands(divide_up(layer.vertical.output, band_height)) {}
};

// The input of one strip as floats, for some channels. Columns in the padding are zero.
class RowRing {
 public:
  RowRing(const FloatDepthwiseLayer& layer, const Tiling& tiling)
      : layer_(layer),
        rows_(inputs_of(layer.vertical, {0, tiling.band_height}).size()),
        width_(inputs_of(layer.horizontal, {0, round_up(tiling.strip_width, kDepthwisePixels)}).size()),
        floats_(rows_ * width_ * kDepthwiseChannels),
        input_rows_(rows_ * width_),
        output_offsets_(rows_ * width_),
        gemm_(make_gemm_params(layer.x.qparams,
                               {layer.expansion_activation, {floats_.data(), true, {}}, {}})) {}

  void begin_strip(Range output_columns) {
    columns_ = inputs_of(layer_.horizontal, output_columns);
    std::memset(floats_.data(), 0, rows_ * width_ * kDepthwiseChannels * sizeof(float));
  }

  // Adds some rows of an image, which take the place of the oldest.
  void fill(int64_t image, Range rows, Range channels) {
    const Range columns = without_padding(layer_.horizontal, columns_);
    if (rows.size() <= 0 || columns.size() == 0) {
      return;
    }
    int64_t count = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t pixel = (image * layer_.vertical.input + row) * layer_.horizontal.input + columns.begin;
      const int64_t offset = offset_of(row) + (columns.begin - columns_.begin) * kDepthwiseChannels;
      if (layer_.expansion == nullptr) {
        copy(pixel, columns.size(), channels, offset);
        continue;
      }
      const int64_t inputs = layer_.expansion->shape().inputs;
      const uint8_t* first = static_cast<const uint8_t*>(layer_.x.data) + pixel * inputs;
      const uint8_t** input_rows = &input_rows_[count];
      int64_t* output_offsets = &output_offsets_[count];
      for (int64_t column = 0; column < columns.size(); ++column) {
        input_rows[column] = first + column * inputs;
        output_offsets[column] = offset + column * kDepthwiseChannels;
      }
      count += columns.size();
    }
    if (count > 0) {
      expand(count, channels, rows.size() == 1 || columns.size() == layer_.horizontal.input);
    }
  }

  const float* operator[](int64_t row) const { return &floats_[offset_of(row)]; }

 private:
  int64_t offset_of(int64_t row) const {
    // A division of 32 bits is much faster on many CPUs.
    return static_cast<uint32_t>(row) % static_cast<uint32_t>(rows_) * width_ * kDepthwiseChannels;
  }

  void copy(int64_t pixel, int64_t count, Range channels, int64_t offset) const {
    const InputView& x = layer_.x;
    const int64_t bytes =
        (pixel * layer_.channels + channels.begin) * (x.is_float ? int64_t{sizeof(float)} : 1);
    const ElementwiseOperand input{static_cast<const uint8_t*>(x.data) + bytes,
                                   x.is_float,
                                   false,
                                   layer_.channels,
                                   x.qparams.scale,
                                   x.qparams.zero_point};
    kernels().elementwise({input, {}, {}, count, channels.size(), offset, kDepthwiseChannels},
                          make_epilogue({}, {floats_.data(), true, {}}));
  }

  void expand(int64_t count, Range channels, bool is_evenly_spaced) {
    const int64_t inputs = layer_.expansion->shape().inputs;
    const KSegment whole_row{0, 0, static_cast<int>(inputs / kKR), 0, 1};
    MBlock m_block{input_rows_.data(), output_offsets_.data(), static_cast<int>(count), &whole_row, 1};
    m_block.row_stride = is_evenly_spaced ? inputs : 0;
    GemmParams gemm = gemm_;
    gemm.m_blocks = &m_block;
    gemm.m_block_count = 1;
    // The ring has room for the whole of the last NR block, and whole vectors are faster.
    gemm.nr_blocks = layer_.expansion->nr_blocks(0, {channels.begin, round_up(channels.end, kNR)});
    kernels().gemm_int8(gemm);
  }

  const FloatDepthwiseLayer& layer_;
  const int64_t rows_;
  const int64_t width_;
  const Scratch<float> floats_;
  const Scratch<const uint8_t*> input_rows_;
  const Scratch<int64_t> output_offsets_;
  const GemmParams gemm_;
  Range columns_{};
};

class Worker {
 public:
  // `sums` is null, or has room for [batch, strips, bands, channels].
  Worker(const FloatDepthwiseLayer& layer, const Tiling& tiling, float* sums)
      : layer_(layer),
        tiling_(tiling),
        sums_(sums),
        taps_(layer.vertical.taps * layer.horizontal.taps),
        ring_(layer, tiling),
        weights_((taps_ + 1) * kDepthwiseChannels),
        input_rows_(tiling.band_height * layer.vertical.taps),
        epilogue_(make_epilogue(layer.activation, layer.output)) {}

  void run(int64_t image, int64_t strip, Range bands, Range channels) {
    const WindowAxis& vertical = layer_.vertical;
    const Range columns{strip * tiling_.strip_width,
                        std::min((strip + 1) * tiling_.strip_width, layer_.horizontal.output)};
    if (strip != strip_) {
      begin_strip(columns);
      strip_ = strip;
    }
    copy_weights(channels);
    FloatDepthwiseParams params = params_for(columns, channels);
    int64_t filled = 0;
    for (int64_t band = bands.begin; band < bands.end; ++band) {
      const Range rows{band * tiling_.band_height,
                       std::min((band + 1) * tiling_.band_height, vertical.output)};
      const Range needed = without_padding(vertical, inputs_of(vertical, rows));
      ring_.fill(image, {std::max(filled, needed.begin), needed.end}, channels);
      filled = needed.end;
      list_rows(rows);
      const int64_t pixel = (image * vertical.output + rows.begin) * layer_.horizontal.output + columns.begin;
      params.output_base = pixel * layer_.channels + channels.begin;
      params.height = rows.size();
      if (sums_ != nullptr) {
        params.sums = sums_ + ((image * tiling_.strips + strip) * tiling_.bands + band) * layer_.channels +
                      channels.begin;
      }
      kernels().depthwise_float(params, epilogue_);
    }
  }

 private:
  // The bias follows the weights.
  void copy_weights(Range channels) const {
    for (int64_t tap = 0; tap <= taps_; ++tap) {
      const float* src =
          (tap < taps_ ? layer_.weights + tap * layer_.channels : layer_.bias) + channels.begin;
      float* dst = &weights_[tap * kDepthwiseChannels];
      if (channels.size() == kDepthwiseChannels) {
        // A copy of a constant size is no call.
        std::memcpy(dst, src, kDepthwiseChannels * sizeof(float));
      } else {
        std::fill(std::copy_n(src, channels.size(), dst), dst + kDepthwiseChannels, 0.F);
      }
    }
  }

  FloatDepthwiseParams params_for(Range columns, Range channels) const {
    const WindowAxis& horizontal = layer_.horizontal;
    FloatDepthwiseParams params{};
    params.window = square_window_of(horizontal);
    params.vertical_taps = layer_.vertical.taps;
    params.horizontal_taps = horizontal.taps;
    params.stride = horizontal.stride;
    params.dilation = horizontal.dilation;
    params.input_rows = input_rows_.data();
    params.weights = weights_.data();
    params.bias = &weights_[taps_ * kDepthwiseChannels];
    params.width = columns.size();
    params.channels = channels.size();
    params.output_offsets = output_offsets_;
    return params;
  }

  void begin_strip(Range columns) {
    ring_.begin_strip(columns);
    for (int64_t pixel = 0; pixel < tiling_.band_height * columns.size(); ++pixel) {
      output_offsets_[pixel] =
          (pixel / columns.size() * layer_.horizontal.output + pixel % columns.size()) * layer_.channels;
    }
  }

  void list_rows(Range rows) const {
    const WindowAxis vertical = layer_.vertical;
    const float** input_row = input_rows_.data();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t tap = 0; tap < vertical.taps; ++tap) {
        const int64_t y = vertical.input_index(row, tap);
        *input_row++ = y < 0 ? nullptr : ring_[y];
      }
    }
  }

  const FloatDepthwiseLayer& layer_;
  const Tiling& tiling_;
  float* const sums_;
  const int64_t taps_;
  RowRing ring_;
  const Scratch<float> weights_;
  const Scratch<const float*> input_rows_;
  const Epilogue epilogue_;
  int64_t output_offsets_[kMaxDepthwisePixels] = {};
  int64_t strip_ = -1;
};

void write_means(const FloatDepthwiseLayer& layer, const float* sums, int64_t parts) {
  const auto pixels = static_cast<double>(layer.vertical.output * layer.horizontal.output);
  for (int64_t image = 0; image < layer.batch; ++image, sums += parts * layer.channels) {
    for (int64_t channel = 0; channel < layer.channels; ++channel) {
      double total = 0;
      for (int64_t part = 0; part < parts; ++part) {
        total += sums[part * layer.channels + channel];
      }
      layer.means[image * layer.channels + channel] = static_cast<float>(total / pixels);
    }
  }
}

}  // namespace

void convolve(const FloatDepthwiseLayer& layer) {
  const int64_t outputs = layer.batch * layer.vertical.output * layer.horizontal.output * layer.channels;
  if (outputs == 0) {
    return;
  }
  const Tiling tiling(layer);
  const int64_t parts = tiling.strips * tiling.bands;
  const Scratch<float> sums(layer.means == nullptr ? 0 : layer.batch * parts * layer.channels);
  const int64_t channel_tiles = divide_up(layer.channels, kDepthwiseChannels);
  // A column is all the bands of one strip and one tile of channels.
  const int64_t columns = layer.batch * tiling.strips * channel_tiles;
  const int64_t cycles = outputs * (layer.vertical.taps * layer.horizontal.taps + 16) / 16;
  // The layers around this one give each thread some rows, which are then in its cache. So threads split the
  // rows of one tall image first, and otherwise the columns.
  constexpr int64_t kMinRowsPerThread = 14;
  const int threads = threads_for(cycles);
  const int slabs = layer.batch == 1 && layer.vertical.output >= kMinRowsPerThread * threads ? threads : 1;
  parallel_run_with_stealing(cycles, columns * slabs, [&](Shard shard) {
    Worker worker(layer, tiling, layer.means == nullptr ? nullptr : sums.data());
    const int shards_per_slab = shard.count / slabs;
    const Range slab = Shard{shard.index / shards_per_slab, slabs}.range_of(tiling.bands);
    const Range own = Shard{shard.index % shards_per_slab, shards_per_slab}.range_of(columns * slab.size());
    for (int64_t next = own.begin; next < own.end;) {
      const auto [column, band] = std::div(next, slab.size());
      const int64_t count = std::min(slab.size() - band, own.end - next);
      const int64_t channel = column % channel_tiles * kDepthwiseChannels;
      worker.run(column / channel_tiles / tiling.strips, column / channel_tiles % tiling.strips,
                 {slab.begin + band, slab.begin + band + count},
                 {channel, std::min(channel + kDepthwiseChannels, layer.channels)});
      next += count;
    }
  });
  if (layer.means != nullptr) {
    write_means(layer, sums.data(), parts);
  }
}

}  // namespace turbo
