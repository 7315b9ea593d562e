// Depthwise convolution in floats, for channels that are too uneven for one range. Each output is its bias
// plus its products in the order of the taps, so every path gives the same bits.
#pragma once

#include "compute/gemm.h"

namespace turbo::JITQUANT_ISA {

using PixelBlock = Floats[kDepthwisePixels];

// Adds one row of a window in kSquareWindows. Each input is loaded once, for all the pixels that read it.
template <int kTaps, int kStride>
JITQUANT_INLINE void add_window_row(const float* inputs, const float* weights, PixelBlock& acc) {
  Floats taps[kTaps];
  JITQUANT_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    taps[tap] = load<Floats>(weights + tap * kDepthwiseChannels);
  }
  constexpr int kColumns = (kDepthwisePixels - 1) * kStride + kTaps;
  _Pragma("GCC unroll 32") for (int column = 0; column < kColumns; ++column) {
    const auto x = load<Floats>(inputs + column * kDepthwiseChannels);
    JITQUANT_UNROLL for (int pixel = 0; pixel < kDepthwisePixels; ++pixel) {
      if (const int tap = column - pixel * kStride; tap >= 0 && tap < kTaps) {
        acc[pixel] = fmadd(x, taps[tap], acc[pixel]);
      }
    }
  }
}

JITQUANT_INLINE void add_any_row(const FloatDepthwiseParams& params, const float* inputs,
                                 const float* weights, PixelBlock& acc) {
  for (int64_t tap = 0; tap < params.horizontal_taps; ++tap) {
    const auto weight = load<Floats>(weights + tap * kDepthwiseChannels);
    JITQUANT_UNROLL for (int pixel = 0; pixel < kDepthwisePixels; ++pixel) {
      const int64_t column = pixel * params.stride + tap * params.dilation;
      acc[pixel] = fmadd(load<Floats>(inputs + column * kDepthwiseChannels), weight, acc[pixel]);
    }
  }
}

// Writes the values of all pixels, and of up to kDepthwisePixels more.
template <class AddRow>
JITQUANT_KERNEL void convolve_floats(const FloatDepthwiseParams params, Floats* values, AddRow add_row) {
  const int64_t vectors = divide_up(params.channels, kLanes);
  const int64_t row_weights = params.horizontal_taps * kDepthwiseChannels;
  for (int64_t row = 0; row < params.height; ++row) {
    const float* const* input_rows = params.input_rows + row * params.vertical_taps;
    for (int64_t column = 0; column < params.width; column += kDepthwisePixels) {
      for (int64_t vector = 0; vector < vectors; ++vector) {
        const int64_t offset = column * params.stride * kDepthwiseChannels + vector * kLanes;
        PixelBlock acc;
        JITQUANT_UNROLL for (Floats& each : acc) { each = load<Floats>(params.bias + vector * kLanes); }
        for (int64_t tap = 0; tap < params.vertical_taps; ++tap) {
          if (input_rows[tap] != nullptr) {
            add_row(input_rows[tap] + offset, params.weights + tap * row_weights + vector * kLanes, acc);
          }
        }
        Floats* first = values + (row * params.width + column) * vectors + vector;
        JITQUANT_UNROLL for (int pixel = 0; pixel < kDepthwisePixels; ++pixel) {
          first[pixel * vectors] = acc[pixel];
        }
      }
    }
  }
}

// Even and odd pixels have a sum each, which hides the latency of an addition.
JITQUANT_KERNEL void sum_outputs(const FloatDepthwiseParams params, const float* output) {
  const int64_t pixels = params.height * params.width;
  for_each_vector(params.channels, [&](int64_t channel, int count) {
    const auto read = [&](int64_t pixel) {
      return load_floats(output + params.output_offsets[pixel] + params.output_base + channel, count);
    };
    Floats even = pixels % 2 == 1 ? read(pixels - 1) : Floats{};
    Floats odd{};
    for (int64_t pixel = 0; pixel + 1 < pixels; pixel += 2) {
      even += read(pixel);
      odd += read(pixel + 1);
    }
    store_floats(params.sums + channel, even + odd, count);
  });
}

inline void depthwise_float(const FloatDepthwiseParams& params, const Epilogue& epilogue) {
  Floats values[(kMaxDepthwisePixels + kDepthwisePixels) * kDepthwiseChannels / kLanes];
  if (params.window < 0) {
    convolve_floats(params, values, [&](const float* inputs, const float* weights, PixelBlock& acc) {
      add_any_row(params, inputs, weights, acc);
    });
  } else {
    dispatch_constant<std::extent_v<decltype(kSquareWindows)>>(params.window + 1, [&](auto window_number) {
      convolve_floats(params, values, [](const float* inputs, const float* weights, PixelBlock& acc) {
        constexpr SquareWindow kShape = kSquareWindows[decltype(window_number)::value - 1];
        add_window_row<kShape.taps, kShape.stride>(inputs, weights, acc);
      });
    });
  }
  apply_epilogue_spilled(
      {values, params.height * params.width, params.channels, params.output_offsets, params.output_base},
      epilogue);
  if (params.sums != nullptr) {
    sum_outputs(params, static_cast<const float*>(epilogue.output));
  }
}

}  // namespace turbo::JITQUANT_ISA
