// Depthwise convolution by a common window. It cuts the output into rectangles, and finds their rows.
#include <cstring>

#include "layers/convolution.h"
#include "layers/sharing.h"

namespace turbo {

namespace {

constexpr int64_t kBlockPixels = 2 * kMostSlidingPixels;
constexpr int64_t kMostBlockRows = 16;
constexpr int64_t kMostTaps = 7;

// The rows that a window may meet, each of which can be read a panel past its end.
class InputRows {
 public:
  explicit InputRows(const Image& x)
      : levels_(x.levels),
        size_(x.width * x.channels),
        first_copied_(x.batch * x.height - (x.channels % kPanel == 0 ? 0 : divide_up(kPanel, size_))),
        spare_(2 * (size_ + kPanel) + kPanel) {
    first_copied_ = std::max<int64_t>(first_copied_, 0);
    const uint8_t* copied = levels_ + first_copied_ * size_;
    std::memset(spare_.data(), x.grid.zero_point, 2 * (size_ + kPanel) + kPanel);
    std::copy(copied, x.end(), copies());
  }

  const uint8_t* padding() const { return spare_.data(); }
  const uint8_t* operator[](int64_t row) const {
    return row < first_copied_ ? levels_ + row * size_ : copies() + (row - first_copied_) * size_;
  }

 private:
  uint8_t* copies() const { return spare_.data() + size_ + kPanel; }

  const uint8_t* levels_;
  int64_t size_;
  // The last rows are read from a copy, unless a pixel is whole panels.
  int64_t first_copied_;
  Scratch<uint8_t> spare_;
};

// Rows are counted through all the images.
void slide_over(const Convolution& layer, int window, const InputRows& input, Range rows) {
  const Axis& down = layer.down;
  const Axis& across = layer.across;
  const int64_t channels = layer.x.channels;
  const int64_t width = even_part(across.output, kMostSlidingPixels);
  const int64_t height = even_part(rows.size(), std::min(kBlockPixels / width, kMostBlockRows));
  Product product = product_of(layer.x.grid, layer.tail);
  product.panels = layer.weights.panels(0, {0, channels});
  ChannelSums::Share sums(layer.sums);
  const uint8_t* sources[kMostBlockRows * kMostTaps];
  int64_t targets[kBlockPixels];
  for (int64_t top = rows.begin; top < rows.end; top += height) {
    const int64_t bottom = std::min(rows.end, top + height);
    const uint8_t** source = sources;
    for (int64_t row = top; row < bottom; ++row) {
      for (int64_t tap = 0; tap < down.taps; ++tap) {
        const int64_t y = down.source(row % down.output, tap);
        *source++ = y < 0 ? input.padding() : input[row / down.output * down.input + y];
      }
    }
    for (int64_t left = 0; left < across.output; left += width) {
      const int64_t right = std::min(across.output, left + width);
      int64_t pixels = 0;
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t column = left; column < right; ++column) {
          targets[pixels++] = (row * across.output + column) * channels;
        }
      }
      kernels().slide_depthwise(product, {window, sources, targets, bottom - top, right - left,
                                          left * across.stride - across.padding, across.input});
      sums.add(targets, pixels, {0, channels});
    }
  }
}

}  // namespace

bool convolve_by_sliding(const Convolution& layer) {
  const Axis& across = layer.across;
  const auto* window =
      std::find_if(std::begin(kSquareWindows), std::end(kSquareWindows), [&](SquareWindow known) {
        return known.taps == across.taps && known.taps == layer.down.taps && known.stride == across.stride;
      });
  if (window == std::end(kSquareWindows) || across.dilation != 1 || across.is_transposed) {
    return false;
  }
  const InputRows input(layer.x);
  const int64_t all_rows = layer.x.batch * layer.down.output;
  in_pieces(product_cycles(layer.output_pixels(), layer.weights.shape()), all_rows / 4, [&](Share share) {
    if (const Range rows = share.of(all_rows); rows.size() > 0) {
      slide_over(layer, static_cast<int>(window - kSquareWindows), input, rows);
    }
  });
  return true;
}

}  // namespace turbo
