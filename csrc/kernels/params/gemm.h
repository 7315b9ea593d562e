// A GEMM multiplies M rows of K quantized inputs by the weights of N output channels.
// docs/internals/kernels.md explains the terms.
#pragma once

#include "params/epilogue.h"

namespace turbo {

// A K group is the kKR consecutive bytes along K that one lane of a dot-product instruction reads. An NR
// block holds the weights of kNR output channels as a sequence of packed rows. A packed row holds one K group
// of each of those channels.
constexpr int kKR = 4;
constexpr int kNR = 16;
constexpr int kPackedRowBytes = kNR * kKR;

// An N tile is the output channels that a microkernel computes at once. This is the widest on any ISA.
constexpr int kMaxNTile = 4 * kNR;

// 4-bit weights are quantized in groups of 32 features, and each group takes five packed rows. The first four
// hold two K groups each, with the earlier one in the low nibbles. The fifth holds each channel's zero point
// and scale as bfloat16.
constexpr int kInt4GroupSize = 32;
constexpr int kInt4GroupRows = 5;

// A GEMM with fewer rows or K groups than these gains nothing from AMX.
constexpr int kMinAmxRows = 6;
constexpr int kMinAmxKGroups = 16;

// On AVX2, a GEMM of dynamically quantized rows adds the products of at least this many K groups in 16 bits.
constexpr int kMinChunkKGroups = 4;

// The Hadamard rotation transforms blocks of at most this many features.
constexpr int kHadamardBlock = 64;
// Dynamic quantization is symmetric about this zero point.
constexpr int kDynamicZeroPoint = 128;

// Consecutive K groups that are also contiguous in the input. They start `offset` bytes after a row's
// pointer, and cover the taps from `first_tap` up to `end_tap`. A tap is one position in a convolution's
// window.
struct KSegment {
  int64_t offset;
  int first_k_group;
  int k_groups;
  int first_tap;
  int end_tap;
};

// Rows of a GEMM that share their K segments. `input_rows` is an indirection buffer with a pointer for each
// row, and `output_offsets` holds the index of each row's first channel in the output.
struct MBlock {
  const uint8_t* const* input_rows;
  const int64_t* output_offsets;
  int rows;
  const KSegment* k_segments;
  int k_segment_count;
  // Dynamically quantized rows have one scale each.
  const float* row_scales = nullptr;
  // 4-bit weights need the sum of each row's signed values in each quantization group.
  const float* group_sums = nullptr;
  // A nonzero stride promises that the rows are this many bytes apart, that they have one K segment, and that
  // the GEMM has no other M block. AMX needs all three.
  int64_t row_stride = 0;
  // This is null, or `gemm_workspace_bytes` of scratch memory that is aligned to a cache line. A workspace
  // promises a row stride, the zero point kDynamicZeroPoint, and that a vector can be read past each row.
  void* workspace = nullptr;
};

constexpr int64_t gemm_workspace_bytes(int64_t rows, int64_t k_groups) {
  return round_up(k_groups / kMinChunkKGroups, 8) * (kPackedRowBytes + (1 + rows) * int64_t{sizeof(int32_t)});
}

// The packed weights of some output channels, as whole NR blocks of which the last may be partly used. Row t
// of `tap_sums` holds each channel's sum of weights over the taps before t.
struct NrBlocks {
  const int8_t* packed_rows;
  int64_t packed_rows_per_block;
  const float* scale;
  const float* bias;
  const int32_t* tap_sums;
  int64_t tap_sums_stride;
  int64_t channels;
  // This is true if the sum of each pair of adjacent weights is at most 128 in magnitude, so that AVX2's
  // 16-bit intermediate sums cannot saturate.
  bool is_pair_safe;
};

// For each row and channel, a GEMM passes this value to the epilogue:
// `accumulator * scale * scale_multiplier + bias * bias_multiplier + bias_addend`.
struct GemmParams {
  const MBlock* m_blocks;
  int m_block_count;
  NrBlocks nr_blocks;
  // These are added to every input pointer and to every output offset.
  int64_t input_base;
  int64_t output_base;
  // This is the zero point of the input.
  int zero_point;
  float scale_multiplier;
  float bias_multiplier;
  float bias_addend;
  Epilogue epilogue;
};

// Before a row of floats is quantized, it is multiplied by the smoothing `factors` if there are any, and then
// it gets a Hadamard rotation if `is_rotated` is true.
struct RowTransform {
  const float* factors;
  bool is_rotated;
  int64_t features;
};

// Transforms contiguous rows of floats, and quantizes each by its largest magnitude. Each row of
// `transformed` and of `quantized` is padded to a multiple of kHadamardBlock.
struct QuantizeParams {
  const float* x;
  int64_t rows;
  RowTransform transform;
  // This is scratch memory for all the rows. Its padding must be zero.
  float* transformed;
  uint8_t* quantized;
  int64_t row_stride;
  // A row that is not finite gets NaN.
  float* scales;
};

}  // namespace turbo
