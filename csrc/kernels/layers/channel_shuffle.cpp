#include "layers/channel_shuffle.h"

#include "layers/threads.h"

namespace turbo {

namespace {

// Compilers turn a loop of this fixed length into a few vector instructions.
constexpr int64_t kBlock = 16;

void interleave_block(const uint8_t* __restrict first, const uint8_t* __restrict second,
                      uint8_t* __restrict y) {
  for (int64_t index = 0; index < kBlock; ++index) {
    y[2 * index] = first[index];
    y[2 * index + 1] = second[index];
  }
}

void shuffle_pixel(const uint8_t* x, int64_t groups, int64_t channels, uint8_t* y) {
  if (groups == 2 && channels >= kBlock) {
    for (int64_t start = 0; start < channels; start += kBlock) {
      // The last block overlaps the one before.
      const int64_t first = std::min(start, channels - kBlock);
      interleave_block(x + first, x + channels + first, y + 2 * first);
    }
    return;
  }
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      y[channel * groups + group] = x[group * channels + channel];
    }
  }
}

}  // namespace

void shuffle_channels(const uint8_t* x, int64_t pixels, int64_t groups, int64_t channels, uint8_t* y) {
  const int64_t width = groups * channels;
  parallel_run(pixels * width / 4, [=](const Shard& shard) {
    const Range range = shard.range_of(pixels);
    for (int64_t pixel = range.begin; pixel < range.end; ++pixel) {
      shuffle_pixel(x + pixel * width, groups, channels, y + pixel * width);
    }
  });
}

}  // namespace turbo
