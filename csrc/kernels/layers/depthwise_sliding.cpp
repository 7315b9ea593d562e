// Depthwise convolution for the windows in kSquareWindows. This file splits the output into rectangles, and
// finds the input rows of each.
#include <cstring>

#include "layers/convolution.h"
#include "layers/gemm_partition.h"

namespace turbo {

namespace {

constexpr int64_t kBlockPixels = 2 * kMaxSlidingPixels;
constexpr int64_t kMaxBlockRows = 16;
constexpr int64_t kMaxTaps = 7;

// The rows of the input, and one row of padding. It is safe to read kNR bytes past the end of each.
class InputRows {
 public:
  explicit InputRows(const ImageView& x)
      : data_(x.data),
        size_(x.width * x.channels),
        first_copied_(x.batch * x.height - (x.channels % kNR == 0 ? 0 : divide_up(kNR, size_))),
        buffer_(2 * (size_ + kNR) + kNR) {
    first_copied_ = std::max<int64_t>(first_copied_, 0);
    const uint8_t* copied = data_ + first_copied_ * size_;
    std::memset(buffer_.data(), x.qparams.zero_point, 2 * (size_ + kNR) + kNR);
    std::copy(copied, x.end(), copies());
  }

  const uint8_t* padding() const { return buffer_.data(); }
  const uint8_t* operator[](int64_t row) const {
    return row < first_copied_ ? data_ + row * size_ : copies() + (row - first_copied_) * size_;
  }

 private:
  uint8_t* copies() const { return buffer_.data() + size_ + kNR; }

  const uint8_t* data_;
  int64_t size_;
  // Rows from this one on are read from a padded copy. None is copied if the channels are a multiple of kNR.
  int64_t first_copied_;
  Scratch<uint8_t> buffer_;
};

// `rows` counts output rows through the whole batch.
void slide_over(const ConvolutionLayer& layer, int window, const InputRows& input, Range rows) {
  const WindowAxis& vertical = layer.vertical;
  const WindowAxis& horizontal = layer.horizontal;
  const int64_t channels = layer.x.channels;
  const int64_t width = balanced_block_size(horizontal.output, kMaxSlidingPixels);
  const int64_t height = balanced_block_size(rows.size(), std::min(kBlockPixels / width, kMaxBlockRows));
  GemmParams gemm = make_gemm_params(layer.x.qparams, layer.post_ops);
  gemm.nr_blocks = layer.weights.nr_blocks(0, {0, channels});
  ChannelSums::ThreadSums sums(layer.sums);
  const uint8_t* input_rows[kMaxBlockRows * kMaxTaps];
  int64_t output_offsets[kBlockPixels];
  for (int64_t top = rows.begin; top < rows.end; top += height) {
    const int64_t bottom = std::min(rows.end, top + height);
    const uint8_t** next_row = input_rows;
    for (int64_t row = top; row < bottom; ++row) {
      for (int64_t tap = 0; tap < vertical.taps; ++tap) {
        const int64_t y = vertical.input_index(row % vertical.output, tap);
        *next_row++ = y < 0 ? input.padding() : input[row / vertical.output * vertical.input + y];
      }
    }
    for (int64_t left = 0; left < horizontal.output; left += width) {
      const int64_t right = std::min(horizontal.output, left + width);
      int64_t pixels = 0;
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t column = left; column < right; ++column) {
          output_offsets[pixels++] = (row * horizontal.output + column) * channels;
        }
      }
      kernels().depthwise_sliding(gemm, {window, input_rows, output_offsets, bottom - top, right - left,
                                         left * horizontal.stride - horizontal.padding, horizontal.input});
      sums.add(output_offsets, pixels, {0, channels});
    }
  }
}

}  // namespace

bool try_depthwise_sliding(const ConvolutionLayer& layer) {
  const int window = square_window_of(layer.horizontal);
  if (window < 0 || !layer.is_flat() || layer.vertical.taps != layer.horizontal.taps) {
    return false;
  }
  const InputRows input(layer.x);
  const int64_t all_rows = layer.x.batch * layer.vertical.output;
  parallel_run_with_stealing(gemm_cycles(layer.output_pixels(), layer.weights.shape()), all_rows / 4,
                             [&](Shard shard) {
                               if (const Range rows = shard.range_of(all_rows); rows.size() > 0) {
                                 slide_over(layer, window, input, rows);
                               }
                             });
  return true;
}

}  // namespace turbo
