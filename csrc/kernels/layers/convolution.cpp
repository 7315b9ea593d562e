#include "layers/convolution.h"

#include <cstring>

#include "layers/sharing.h"

namespace turbo {

namespace {

// A rectangle of output pixels, in every image, whose windows meet the input with the same taps.
struct Region {
  Segment down;
  Segment across;
  std::vector<Run> runs;
  int64_t pixels;
};

// Neighbouring taps of a row are one run, where their channels lie side by side.
std::vector<Run> runs_of(const Convolution& layer, const Segment& down, const Segment& across) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t inputs = shape.bank_inputs();
  const bool is_adjacent = inputs == layer.x.channels && across.taps.step == 1 && across.tap_distance == 1;
  const int64_t length = is_adjacent ? across.taps.count : 1;
  std::vector<Run> runs;
  runs.reserve(down.taps.count * across.taps.count);
  for (int64_t y = 0; y < down.taps.count; ++y) {
    for (int64_t x = 0; x < across.taps.count; x += length) {
      const int64_t pixel = y * down.tap_distance * layer.x.width + x * across.tap_distance;
      const int64_t tap = down.taps[y] * shape.width + across.taps[x];
      runs.push_back({pixel * layer.x.channels, static_cast<int>(tap * inputs / kQuad),
                      static_cast<int>(length * inputs / kQuad), static_cast<int>(tap),
                      static_cast<int>(tap + length)});
    }
  }
  return runs;
}

std::vector<Region> regions_of(const Convolution& layer) {
  const std::vector<Segment> columns = segments_of(layer.across);
  std::vector<Region> regions;
  for (const Segment& down : segments_of(layer.down)) {
    for (const Segment& across : columns) {
      const int64_t pixels = layer.x.batch * down.outputs.count * across.outputs.count;
      regions.push_back({down, across, runs_of(layer, down, across), pixels});
    }
  }
  return regions;
}

// Whether each output pixel reads just the input pixel of the same index.
bool is_pointwise(const Convolution& layer) {
  const auto keeps_places = [](const Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
  };
  return keeps_places(layer.down) && keeps_places(layer.across);
}

// Rows that are not whole quads, as a stem's are not, or that are gated, are made in the nearest cache. So
// are windows for a matrix unit, which needs its rows evenly spaced.
bool gathers_rows(const Convolution& layer) {
  const WeightShape& shape = layer.weights.shape();
  const bool suits_unit = kernels().has_matrix_unit && layer.output_pixels() >= kLeastUnitRows &&
                          shape.lines_per_panel() >= kLeastUnitQuads && shape.bank_size() >= 2 * kPanel &&
                          !layer.down.is_transposed && !layer.across.is_transposed;
  return shape.bank_inputs() % kQuad != 0 || layer.gate.factors != nullptr ||
         (suits_unit && !is_pointwise(layer));
}

// An odd number of cache lines, so that rows do not compete for one place in the cache.
int64_t pitch_for(int64_t bytes) {
  return bytes <= kLine ? round_up(bytes, kQuad) : (divide_up(bytes, kLine) | 1) * kLine;
}

// Collects one thread's pixels, and multiplies them a block at a time.
class Block {
 public:
  Block(const Convolution& layer, const Part& part)
      : layer_(layer),
        shape_(layer.weights.shape()),
        inputs_(shape_.bank_inputs()),
        banks_(shape_.banks()),
        channels_(part.channels),
        capacity_(part.block_rows(layer.x.channels)),
        is_gathered_(gathers_rows(layer)),
        patch_pitch_(pitch_for(shape_.taps() * inputs_ + kCopied)),
        product_(product_of(layer.gate.factors == nullptr ? layer.x.grid : layer.gate.grid, layer.tail)),
        sources_(2 * capacity_),
        targets_(capacity_),
        patches_(is_gathered_ ? capacity_ * patch_pitch_ : 0),
        sums_(layer.sums) {
    for (int64_t row = 0; is_gathered_ && row < capacity_; ++row) {
      sources_[capacity_ + row] = &patches_[row * patch_pitch_];
    }
  }

  void add(const Region& region, Range pixels) {
    const Segment& down = region.down;
    const Segment& across = region.across;
    const Image& x = layer_.x;
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t first = rows_;
      const int64_t last = std::min(capacity_, first + pixels.end - pixel);
      int64_t column = pixel % across.outputs.count;
      int64_t row = pixel / across.outputs.count % down.outputs.count;
      int64_t image = pixel / across.outputs.count / down.outputs.count;
      while (rows_ < last) {
        const int64_t count = std::min(last - rows_, across.outputs.count - column);
        const int64_t source = (image * x.height + down.sources[row]) * x.width + across.sources[column];
        const int64_t target =
            (image * layer_.down.output + down.outputs[row]) * layer_.across.output + across.outputs[column];
        add_row({source * x.channels, count, across.sources.step * x.channels},
                {target * shape_.outputs, count, across.outputs.step * shape_.outputs});
        column = 0;
        if (++row == down.outputs.count) {
          row = 0;
          ++image;
        }
      }
      spans_.push_back({&sources_[first], &targets_[first], static_cast<int>(last - first),
                        region.runs.data(), static_cast<int>(region.runs.size())});
      spans_.back().pitch = is_pointwise(layer_) ? x.channels : 0;
      pixel += last - first;
      if (rows_ == capacity_) {
        multiply();
      }
    }
  }

  void multiply() {
    if (rows_ == 0) {
      return;
    }
    const Run whole_patch{0, 0, static_cast<int>(shape_.lines_per_panel()), 0,
                          static_cast<int>(shape_.taps())};
    Span patches{&sources_[capacity_], targets_.data(), static_cast<int>(rows_), &whole_patch, 1};
    patches.pitch = patch_pitch_;
    Product product = product_;
    product.spans = is_gathered_ ? &patches : spans_.data();
    product.span_count = is_gathered_ ? 1 : static_cast<int>(spans_.size());
    for (int64_t bank = 0; bank < banks_; ++bank) {
      if (is_gathered_) {
        gather(bank);
      }
      product.panels = layer_.weights.panels(bank, channels_);
      product.source_shift = is_gathered_ ? 0 : bank * inputs_;
      product.target_shift = bank * (shape_.outputs / banks_) + channels_.begin;
      kernels().multiply(product);
      sums_.add(targets_.data(), rows_, {product.target_shift, product.target_shift + channels_.size()});
    }
    rows_ = 0;
    spans_.clear();
  }

 private:
  // Patches are copied this many bytes at a time, where reading on does no harm.
  static constexpr int64_t kCopied = 16;

  void add_row(const Progression sources, const Progression targets) {
    const uint8_t* levels = layer_.x.levels;
    const uint8_t** source = &sources_[rows_];
    int64_t* target = &targets_[rows_];
    for (int64_t index = 0; index < sources.count; ++index) {
      source[index] = levels + sources[index];
      target[index] = targets[index];
    }
    rows_ += sources.count;
  }

  void gather(int64_t bank) {
    if (layer_.gate.factors != nullptr) {
      return gather_gated();
    }
    uint8_t* patch = patches_.data();
    for (const Span& span : spans_) {
      gather_span(span, bank * inputs_, patch);
      patch += span.rows * patch_pitch_;
    }
  }

  void gather_span(const Span span, int64_t shift, uint8_t* patch) const {
    const int64_t inputs = inputs_;
    const int64_t pitch = patch_pitch_;
    const int64_t length = span.run_count == 0 ? 0 : (span.runs->end_tap - span.runs->first_tap) * inputs;
    const bool is_whole = span.run_count * length == shape_.taps() * inputs_;
    if (!is_whole) {
      std::memset(patch, layer_.x.grid.zero_point, span.rows * pitch);
    }
    for (const Run* run = span.runs; run != span.runs + span.run_count; ++run) {
      const int64_t offset = run->offset + shift;
      uint8_t* target = patch + run->first_tap * inputs;
      // Sources rise, and what is written past a run is overwritten by the next.
      if (is_whole && length <= 3 * kCopied &&
          layer_.x.end() - span.sources[span.rows - 1] >= offset + length + kCopied) {
        for (int64_t at = 0; at < length; at += kCopied) {
          copy_from_rows(span, offset + at, kCopied, target + at, pitch);
        }
      } else {
        copy_from_rows(span, offset, length, target, pitch);
      }
    }
  }

  static void copy_from_rows(const Span span, int64_t offset, int64_t length, uint8_t* target,
                             int64_t pitch) {
    for (int row = 0; row < span.rows; ++row, target += pitch) {
      std::memcpy(target, span.sources[row] + offset, length);
    }
  }

  void gather_gated() {
    const Image& x = layer_.x;
    const Finish finish = finish_of({}, {patches_.data(), false, layer_.gate.grid});
    const int64_t first_pixel = (sources_[0] - x.levels) / x.channels;
    for (int64_t row = 0, count = 0; row < rows_; row += count) {
      const int64_t image = (first_pixel + row) / (x.height * x.width);
      count = std::min(rows_, (image + 1) * x.height * x.width - first_pixel) - row;
      const Operand levels{sources_[row], false, false, x.channels, x.grid.scale, x.grid.zero_point};
      const Operand factors{layer_.gate.factors + image * x.channels, true};
      kernels().combine({levels, factors, {}, count, x.channels, row * patch_pitch_, patch_pitch_}, finish);
    }
  }

  const Convolution& layer_;
  const WeightShape& shape_;
  const int64_t inputs_;
  const int64_t banks_;
  const Range channels_;
  const int64_t capacity_;
  const bool is_gathered_;
  const int64_t patch_pitch_;
  const Product product_;
  // Those in the image, and then those of the patches.
  Scratch<const uint8_t*> sources_;
  Scratch<int64_t> targets_;
  Scratch<uint8_t> patches_;
  ChannelSums::Share sums_;
  std::vector<Span> spans_;
  int64_t rows_ = 0;
};

}  // namespace

void convolve(const Convolution& layer) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t pixels = layer.output_pixels();
  if (pixels == 0) {
    return;
  }
  if (shape.is_depthwise()) {
    return convolve_depthwise(layer);
  }
  const std::vector<Region> regions = regions_of(layer);
  for_each_part(pixels, shape.bank_size(), shape, gathers_rows(layer), [&](const Part& part) {
    Block block(layer, part);
    int64_t before = 0;
    for (const Region& region : regions) {
      block.add(region, {std::max<int64_t>(part.rows.begin - before, 0),
                         std::min(part.rows.end - before, region.pixels)});
      before += region.pixels;
    }
    block.multiply();
  });
}

}  // namespace turbo
