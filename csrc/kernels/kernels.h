// The interface between layers/ and the kernels: a table of kernels for each ISA, which take the structs of
// params/. Kernels do not check their arguments. Every ISA gives the same bits, unless a comment says
// otherwise.
#pragma once

#include "params/attention.h"
#include "params/elementwise.h"
#include "params/gemm.h"
#include "params/windows.h"

namespace turbo {

// The kernels of one ISA.
struct Kernels {
  const char* name;
  // A GEMM microkernel computes this many rows at once.
  int mr;
  // If this is true, `gemm_int8` is several times faster for an M block that has a row stride.
  bool has_amx;
  // This is the time of a dot product of four bytes, in those of two 16-bit values.
  float dot4_time;

  void (*gemm_int8)(const GemmParams& gemm);
  // Each input row has its own K group for each channel, and each K segment is one K group.
  void (*gemm_depthwise)(const GemmParams& gemm);
  // This takes the weights and the epilogue from `gemm`, and ignores its M blocks.
  void (*depthwise_sliding)(const GemmParams& gemm, const SlidingWindowParams& sliding);
  void (*depthwise_float)(const FloatDepthwiseParams& params, const Epilogue& epilogue);
  // The input rows are signed and contiguous, so the K segments are ignored.
  void (*gemm_int4)(const GemmParams& gemm);
  // So are these. Each packed row holds two K groups of unsigned nibbles. An accumulator is 16 times their
  // dot product, plus the row's one value in `group_sums`.
  void (*gemm_high_nibbles)(const GemmParams& gemm);
  // This takes the weights and the epilogue from `gemm`, and ignores its M blocks.
  void (*winograd)(const GemmParams& gemm, const WinogradParams& params);
  void (*winograd_8bit_inputs)(const WinogradParams& params, int zero_point, const Winograd8Rows& rows);
  // `products` is [tiles, kWinograd8Products, kMaxNTile], for the output channels from `channel` on.
  void (*winograd_8bit_outputs)(const WinogradParams& params, const float* products, int64_t channel,
                                const Epilogue& epilogue);
  // This returns the largest sum of the magnitudes of one channel's 8-bit weights.
  int64_t (*largest_filter_norm)(const NrBlocks& nr_blocks);
  void (*interleave)(const InterleaveParams& params);
  // This benchmark returns the number of multiply-adds that it did.
  int64_t (*multiply_at_peak)(int64_t rounds);

  void (*elementwise)(const ElementwiseParams& params, const Epilogue& epilogue);
  void (*requantize_channels)(RequantizeParams params);
  void (*sum_moments)(MomentParams params);
  Extremes (*find_extremes)(const float* x, int64_t count);

  void (*max_pixels)(const PixelList& pixels, uint8_t* maxima);
  // The pixels hold floats, though `channels` and the offsets count bytes. This propagates NaN.
  void (*max_float_pixels)(const PixelList& pixels, uint8_t* maxima);
  // This adds each channel's values to `sums`. It takes at most 2^23 pixels in one call.
  void (*sum_pixels)(const PixelList& pixels, int64_t* sums);
  // This passes the sum of `weight * (value - zero_point)` over the pixels to the epilogue.
  void (*weighted_sum_pixels)(const PixelList& pixels, const float* weights, int zero_point,
                              const Epilogue& epilogue, int64_t output_offset);

  // This returns the largest magnitude in `y`, which may be the same array as `x`.
  float (*transform_row)(const float* x, const RowTransform& transform, float* y);
  void (*quantize_rows)(const QuantizeParams& params);
  // This converts a quantized row to int8 in place, and writes the sum of each quantization group.
  void (*sum_int4_groups)(uint8_t* quantized, int64_t groups, float* sums);

  // This packs the keys and values, and returns the largest magnitude among the keys. It returns infinity if
  // a key or a value is not finite, or if the values are large enough to overflow a sum.
  float (*pack_kv)(const AttentionParams& params);
  // The next three are attention with 16-bit operands. Each query, key and value must be contiguous.
  // This uses one row of `scores`. Without `scans_masks`, the spans follow only from the causal mask.
  void (*find_key_spans)(const AttentionParams& params, bool scans_masks, KeySpan* spans);
  // This returns the largest norm of a key, or infinity if a key or a value is out of range.
  float (*pack_kv_int16)(const AttentionParams& params, const Int16Attention& state);
  // This declines each query whose result would be inaccurate or is not finite, or whose keys are all masked.
  void (*attention_int16)(const AttentionParams& params, const Int16Attention& state, float max_key_norm,
                          bool* is_declined);
  // These three return false if they meet NaN or infinity, and their output is then invalid.
  // `attention_unpacked` needs no `pack_kv`, but each query, key and value must be contiguous.
  bool (*attention_packed)(const AttentionParams& params, float key_absmax);
  bool (*attention_unpacked)(const DecodingParams& params);
  bool (*normalize)(const NormParams& params, int64_t rows);
  // This returns false if a value is NaN or too large, and its output is then invalid.
  bool (*to_float16)(const float* x, int64_t count, uint16_t* y);
  void (*from_float16)(const uint16_t* x, int64_t count, float* y);
  // This applies rotary position embedding (RoPE) to one row of `2 * half` features.
  void (*rope)(const float* x, const float* cos, const float* sin, int64_t half, float* y);
  void (*lstm_step)(const RecurrentStep& step);
  void (*gru_step)(const RecurrentStep& step);
};

}  // namespace turbo
