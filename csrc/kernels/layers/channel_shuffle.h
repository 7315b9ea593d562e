// The channel shuffle of ShuffleNet, which interleaves the channels of several groups.
#pragma once

#include <cstdint>

namespace turbo {

// Turns [pixels, groups, channels] into [pixels, channels, groups].
void shuffle_channels(const uint8_t* x, int64_t pixels, int64_t groups, int64_t channels, uint8_t* y);

}  // namespace turbo
