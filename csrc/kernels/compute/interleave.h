// Interleaves the channels of four pixels into K groups, as a depthwise GEMM reads them.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

JITQUANT_KERNEL void interleave_pixels(const InterleaveParams& params) {
  const auto end = reinterpret_cast<uintptr_t>(params.end);
  // Reading a whole vector is harmless unless it crosses the end of the image.
  const auto read = [=](const uint8_t* src) {
    const uintptr_t left = end - reinterpret_cast<uintptr_t>(src);
    return left - 1 < kVectorBytes - 1 ? load_bytes(src, static_cast<int>(left)) : load<Bytes>(src);
  };
  const int64_t first = params.first_channel;
  const int64_t last = first + params.channels;
  const int64_t row_stride = params.row_stride;
  uint8_t* row = params.output;
  const auto run = [&](auto read_vector) {
    for (const InterleaveSources *sources = params.sources, *stop = sources + params.count; sources != stop;
         ++sources) {
      const auto [a, b, c, d] = sources->pixels;
      uint8_t* dst = row;
      for (int64_t pos = first; pos < last; pos += kVectorBytes) {
        Bytes k_groups[kKR];
        interleave(read_vector(a + pos), read_vector(b + pos), read_vector(c + pos), read_vector(d + pos),
                   k_groups);
        JITQUANT_UNROLL for (const Bytes vector : k_groups) {
          store(dst, vector);
          dst += kVectorBytes;
        }
      }
      row += row_stride;
    }
  };
  if (params.end == nullptr || params.channels % kVectorBytes == 0) {
    run([](const uint8_t* src) { return load<Bytes>(src); });
  } else {
    run(read);
  }
}

}  // namespace turbo::JITQUANT_ISA
