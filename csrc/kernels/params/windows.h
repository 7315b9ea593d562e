// The parameters of the kernels that slide a window: depthwise convolutions, Winograd's algorithm and pools.
#pragma once

#include "params/gemm.h"

namespace turbo {

// Four pixels to interleave, so that each channel's four values form one K group.
struct InterleaveSources {
  const uint8_t* pixels[kKR];
};

// Interleaves `channels` channels from `first_channel` on, for each of `count` sources, and writes the
// results `row_stride` bytes apart. If `end` is set, no read crosses it. The kernel may write up to four
// vectors past the last row.
struct InterleaveParams {
  const InterleaveSources* sources;
  int64_t count;
  int64_t first_channel;
  int channels;
  const uint8_t* end;
  uint8_t* output;
  int64_t row_stride;
};

// A square window without dilation. The sliding depthwise kernel is compiled for each window in this list.
struct SquareWindow {
  int taps;
  int stride;
};
constexpr SquareWindow kSquareWindows[] = {{3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}};
constexpr int kMaxSlidingPixels = 56;

// A rectangle of a depthwise convolution's output, at most kMaxSlidingPixels wide. For each output row,
// `input_rows` points to one whole input row for each row of the window. The kernel may read up to kNR bytes
// past the end of an input row.
struct SlidingWindowParams {
  // This is an index into kSquareWindows.
  int window;
  const uint8_t* const* input_rows;
  const int64_t* output_offsets;
  int64_t height;
  int64_t width;
  // The first window starts at this input column, which is negative if it is in the padding.
  int64_t first_column;
  int64_t input_width;
};

// The float depthwise kernel takes this many channels, and keeps this many pixels in registers. Most
// networks' maps are a multiple of that wide.
constexpr int kDepthwiseChannels = 2 * kNR;
constexpr int kDepthwisePixels = 7;
constexpr int kMaxDepthwisePixels = 112;

// A rectangle of a float depthwise convolution's output, of at most kMaxDepthwisePixels. Each input pixel,
// each tap of `weights`, and `bias` hold kDepthwiseChannels floats.
struct FloatDepthwiseParams {
  // This is the index in kSquareWindows of a window that is like this one horizontally, or -1.
  int window;
  int64_t vertical_taps;
  int64_t horizontal_taps;
  // These two are horizontal.
  int64_t stride;
  int64_t dilation;
  // For each output row, this has a pointer for each row of the window, which is null in the padding. A row
  // starts where the first window does, and is long enough for a multiple of kDepthwisePixels outputs.
  const float* const* input_rows;
  const float* weights;
  const float* bias;
  int64_t height;
  int64_t width;
  int64_t channels;
  const int64_t* output_offsets;
  int64_t output_base;
  // If this is set, it receives each channel's sum of the float output.
  float* sums;
};

// Winograd's algorithm computes a tile of 4x4 output pixels from 6x6 input pixels.
constexpr int kWinogradOutputs = 4;
constexpr int kWinogradInputs = 6;
constexpr int kWinogradPositions = kWinogradInputs * kWinogradInputs;
// The weights are transformed for this many input channels at a time.
constexpr int kWinogradChunk = 128;

// The first input pixel of a tile may be in the padding. A tile at an edge has fewer `rows` or `columns`.
struct WinogradTile {
  const uint8_t* image;
  int64_t input_slice;
  int64_t input_row;
  int64_t input_column;
  int64_t output_offset;
  int rows;
  int columns;
};

// `inputs` and `outputs` count channels, and the first must be whole K groups.
// In a volume, the channels of the `slices` slices that a window covers count as one pixel's.
struct WinogradParams {
  const WinogradTile* tiles;
  int64_t tile_count;
  int64_t slices;
  int64_t depth;
  int64_t height;
  int64_t width;
  int64_t inputs;
  int64_t output_width;
  int64_t outputs;
  // This is one pixel of zero points.
  const uint8_t* padding;
  // This is scratch memory that is aligned to a cache line. The exact form needs `winograd_workspace_bytes`,
  // and the 8-bit form needs kWinograd8Positions int16 for each input channel of a padded row.
  void* workspace;
};

constexpr int64_t winograd_workspace_bytes(int64_t tiles, int64_t inputs) {
  const int64_t vectors = kWinogradChunk + 1 + 2 * tiles;
  return kWinogradPositions * (vectors * kMaxVectorBytes + tiles * round_up(inputs, kWinogradChunk) * 2);
}

// The 8-bit form of Winograd's algorithm computes 2x2 output pixels from 4x4 input pixels. The position whose
// input is the sum of four pixels carries most of the signal. Its weights are therefore split into two
// bytes, of which the second has a product of its own.
constexpr int kWinograd8Outputs = 2;
constexpr int kWinograd8Inputs = 4;
constexpr int kWinograd8Positions = kWinograd8Inputs * kWinograd8Inputs;
constexpr int kWinograd8Sum = kWinograd8Inputs + 1;
constexpr int kWinograd8Products = kWinograd8Positions + 1;

// Each position of each tile is one dynamically quantized row. Rows are by position, and then by tile.
struct Winograd8Rows {
  uint8_t* quantized;
  int64_t row_stride;
  float* scales;
};

// The input pixels that one output pixel is computed from, as offsets into a channels-last image.
struct PixelList {
  const uint8_t* image;
  const int64_t* offsets;
  int64_t count;
  int64_t channels;
};

}  // namespace turbo
