// Kernels that join several pixels, channel by channel.
#pragma once

#include "compute/finish.h"

namespace turbo::JITQUANT_SET {

JITQUANT_KERNEL void interleave_pixels(const Interleaving& task) {
  const auto end = reinterpret_cast<uintptr_t>(task.end);
  // Reading a whole vector is harmless unless it crosses the end of the image.
  const auto read = [=](const uint8_t* source) {
    const uintptr_t left = end - reinterpret_cast<uintptr_t>(source);
    return left - 1 < kVectorBytes - 1 ? load_bytes(source, static_cast<int>(left)) : load<Bytes>(source);
  };
  const int64_t first = task.first_channel;
  const int64_t last = first + task.channels;
  const int64_t pitch = task.pitch;
  uint8_t* row = task.quads;
  const auto run = [&](auto read_vector) {
    for (const QuadSources *sources = task.sources, *stop = sources + task.count; sources != stop;
         ++sources) {
      const auto [a, b, c, d] = sources->pixels;
      uint8_t* target = row;
      for (int64_t at = first; at < last; at += kVectorBytes) {
        Bytes quads[kQuad];
        interleave(read_vector(a + at), read_vector(b + at), read_vector(c + at), read_vector(d + at), quads);
        JITQUANT_UNROLL for (const Bytes vector : quads) {
          store(target, vector);
          target += kVectorBytes;
        }
      }
      row += pitch;
    }
  };
  if (task.end == nullptr || task.channels % kVectorBytes == 0) {
    run([](const uint8_t* source) { return load<Bytes>(source); });
  } else {
    run(read);
  }
}

// Covers the channels with the widest vectors that fit, of which the last overlaps the one before it.
template <int kWidth = kVectorBytes>
void maximum_of(const Pixels& pixels, uint8_t* maxima) {
  if constexpr (kWidth > 1) {
    if (pixels.channels < kWidth) {
      return maximum_of<kWidth / 2>(pixels, maxima);
    }
  }
  using Vector __attribute__((vector_size(kWidth))) = uint8_t;
  const auto [image, offsets, count, channels] = pixels;
  for (int64_t next = 0; next < channels; next += kWidth) {
    const int64_t channel = next + kWidth <= channels ? next : channels - kWidth;
    Vector most{};
    for (int64_t index = 0; index < count; ++index) {
      Vector levels;
      std::memcpy(&levels, image + offsets[index] + channel, kWidth);
      most = levels > most ? levels : most;
    }
    std::memcpy(maxima + channel, &most, kWidth);
  }
}

JITQUANT_KERNEL void add_up(const Pixels& pixels, int64_t* sums) {
  const uint8_t* image = pixels.image;
  const int64_t* offsets = pixels.offsets;
  const int64_t pixel_count = pixels.count;
  for_each_vector(pixels.channels, [=](int64_t channel, int count) {
    Ints sum{};
    for (int64_t index = 0; index < pixel_count; ++index) {
      sum += load_levels(image + offsets[index] + channel, count);
    }
    for (int lane = 0; lane < count; ++lane) {
      sums[channel + lane] += sum[lane];
    }
  });
}

JITQUANT_KERNEL void blend(const Pixels& pixels, const float* weights, int zero_point, const Finish& finish,
                           int64_t target) {
  constexpr int64_t kColumns = 512;
  Floats parked[kColumns / kLanes];
  for (int64_t first = 0; first < pixels.channels; first += kColumns) {
    const int64_t columns = pixels.channels - first < kColumns ? pixels.channels - first : kColumns;
    for (int64_t index = 0; index < pixels.count; ++index) {
      const uint8_t* pixel = pixels.image + pixels.offsets[index] + first;
      const Floats weight = splat(weights[index]);
      Floats* sum = parked;
      for_each_vector(columns, [&](int64_t channel, int count) {
        const Floats steps = to_floats(load_levels(pixel + channel, count) - zero_point);
        *sum = multiply_add(steps, weight, index == 0 ? Floats{} : *sum);
        ++sum;
      });
    }
    finish_parked({parked, 1, columns, &target, first}, finish);
  }
}

}  // namespace turbo::JITQUANT_SET
