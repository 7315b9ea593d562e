// The kernels of pooling and resizing, which reduce several pixels to one, channel by channel.
#pragma once

#include "compute/epilogue.h"

namespace turbo::JITQUANT_ISA {

// Uses the widest vector that is no wider than a pixel. The last vector overlaps the one before it.
template <int kWidth = kVectorBytes>
void max_pixels(const PixelList& pixels, uint8_t* maxima) {
  if constexpr (kWidth > 1) {
    if (pixels.channels < kWidth) {
      return max_pixels<kWidth / 2>(pixels, maxima);
    }
  }
  using Vector __attribute__((vector_size(kWidth))) = uint8_t;
  const auto [image, offsets, count, channels] = pixels;
  for (int64_t next = 0; next < channels; next += kWidth) {
    const int64_t channel = next + kWidth <= channels ? next : channels - kWidth;
    Vector highest{};
    for (int64_t index = 0; index < count; ++index) {
      Vector quantized;
      std::memcpy(&quantized, image + offsets[index] + channel, kWidth);
      highest = quantized > highest ? quantized : highest;
    }
    std::memcpy(maxima + channel, &highest, kWidth);
  }
}

JITQUANT_KERNEL void max_float_pixels(const PixelList& given, uint8_t* maxima) {
  const PixelList pixels = given;
  for_each_vector(pixels.channels / int64_t{sizeof(float)}, [&](int64_t channel, int count) {
    Floats highest = splat(-INFINITY);
    for (int64_t index = 0; index < pixels.count; ++index) {
      const Floats x =
          load_floats(reinterpret_cast<const float*>(pixels.image + pixels.offsets[index]) + channel, count);
      highest = x == x ? maximum(x, highest) : x;  // NOLINT(misc-redundant-expression)
    }
    store_floats(reinterpret_cast<float*>(maxima) + channel, highest, count);
  });
}

JITQUANT_KERNEL void sum_pixels(const PixelList& pixels, int64_t* sums) {
  const uint8_t* image = pixels.image;
  const int64_t* offsets = pixels.offsets;
  const int64_t pixel_count = pixels.count;
  for_each_vector(pixels.channels, [=](int64_t channel, int count) {
    Ints sum{};
    for (int64_t index = 0; index < pixel_count; ++index) {
      sum += load_u8(image + offsets[index] + channel, count);
    }
    for (int lane = 0; lane < count; ++lane) {
      sums[channel + lane] += sum[lane];
    }
  });
}

JITQUANT_KERNEL void weighted_sum_pixels(const PixelList& pixels, const float* weights, int zero_point,
                                         const Epilogue& epilogue, int64_t output_offset) {
  constexpr int64_t kColumns = 512;
  Floats spilled[kColumns / kLanes];
  for (int64_t first = 0; first < pixels.channels; first += kColumns) {
    const int64_t columns = pixels.channels - first < kColumns ? pixels.channels - first : kColumns;
    for (int64_t index = 0; index < pixels.count; ++index) {
      const uint8_t* pixel = pixels.image + pixels.offsets[index] + first;
      const Floats weight = splat(weights[index]);
      Floats* sum = spilled;
      for_each_vector(columns, [&](int64_t channel, int count) {
        const Floats centered = to_floats(load_u8(pixel + channel, count) - zero_point);
        *sum = fmadd(centered, weight, index == 0 ? Floats{} : *sum);
        ++sum;
      });
    }
    apply_epilogue_spilled({spilled, 1, columns, &output_offset, first}, epilogue);
  }
}

}  // namespace turbo::JITQUANT_ISA
