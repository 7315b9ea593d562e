// Fills the table of kernels. This file is compiled once for each ISA, with that ISA's flags.
#include "compute/attention.h"
#include "compute/attention_decoding.h"
#include "compute/attention_int16.h"
#include "compute/depthwise_float.h"
#include "compute/depthwise_sliding.h"
#include "compute/dynamic_quantization.h"
#include "compute/elementwise.h"
#include "compute/gemm.h"
#include "compute/interleave.h"
#include "compute/norms.h"
#include "compute/peak_throughput.h"
#include "compute/pool_resize.h"
#include "compute/recurrent.h"
#include "compute/rope.h"
#include "compute/statistics.h"
#include "compute/winograd.h"
#include "compute/winograd_8bit.h"

#ifdef JITQUANT_HAS_AMX
#include "compute/gemm_amx.h"
#endif
#ifdef JITQUANT_HAS_PARTIAL_SUMS
#include "compute/gemm_partial_sums.h"
#endif

#define JITQUANT_QUOTE(name) #name
#define JITQUANT_NAME_OF(isa) JITQUANT_QUOTE(isa)

namespace turbo::JITQUANT_ISA {

Kernels make_kernels() {
  Kernels kernels{};
  kernels.name = JITQUANT_NAME_OF(JITQUANT_ISA);
  kernels.mr = kMR;
  kernels.dot4_time = kDot4Time;
  kernels.gemm_int8 = run_gemm<Int8Microkernel<BroadcastInput>>;
  kernels.gemm_depthwise = run_gemm<Int8Microkernel<DepthwiseInput>>;
  kernels.depthwise_sliding = depthwise_sliding;
  kernels.depthwise_float = depthwise_float;
  kernels.gemm_int4 = run_gemm<Int4Microkernel>;
  kernels.gemm_high_nibbles = run_gemm<HighNibbleMicrokernel>;
  kernels.winograd = winograd;
  kernels.winograd_8bit_inputs = winograd_8bit_inputs;
  kernels.winograd_8bit_outputs = winograd_8bit_outputs;
  kernels.largest_filter_norm = largest_filter_norm;
  kernels.interleave = interleave_pixels;
  kernels.multiply_at_peak = multiply_at_peak;
  kernels.elementwise = elementwise;
  kernels.requantize_channels = requantize_channels;
  kernels.sum_moments = sum_moments;
  kernels.find_extremes = find_extremes;
  kernels.max_pixels = max_pixels<>;
  kernels.max_float_pixels = max_float_pixels;
  kernels.sum_pixels = sum_pixels;
  kernels.weighted_sum_pixels = weighted_sum_pixels;
  kernels.transform_row = transform_row;
  kernels.quantize_rows = quantize_rows;
  kernels.sum_int4_groups = sum_int4_groups;
  kernels.pack_kv = pack_kv;
  kernels.attention_packed = attention_packed;
  kernels.attention_unpacked = attention_unpacked;
  kernels.find_key_spans = find_key_spans;
  kernels.pack_kv_int16 = pack_kv_int16;
  kernels.attention_int16 = attention_int16;
  kernels.normalize = normalize;
  kernels.to_float16 = to_float16;
  kernels.from_float16 = from_float16;
  kernels.rope = rope;
  kernels.lstm_step = lstm_step;
  kernels.gru_step = gru_step;
#ifdef JITQUANT_HAS_AMX
  kernels.has_amx = true;
  kernels.mr = kTmmRows;
  kernels.dot4_time = kDot4Time / 4;
  kernels.gemm_int8 = run_gemm_amx;
#endif
#ifdef JITQUANT_HAS_PARTIAL_SUMS
  kernels.gemm_int8 = run_gemm_partial_sums;
#endif
  return kernels;
}

}  // namespace turbo::JITQUANT_ISA
