// The interface between layers/ and the kernels: parameter structs, and a table of kernels for each ISA.
// Kernels do not check their arguments. Every ISA gives the same bits, unless a comment says otherwise.
//
// A GEMM multiplies M rows of K quantized inputs by the weights of N output channels.
// docs/internals/kernels.md explains the terms.
#pragma once

#include <cstdint>

namespace turbo {

// A K group is the kKR consecutive bytes along K that one lane of a dot-product instruction reads. An NR
// block holds the weights of kNR output channels as a sequence of packed rows. A packed row holds one K group
// of each of those channels.
constexpr int kKR = 4;
constexpr int kNR = 16;
constexpr int kPackedRowBytes = kNR * kKR;

constexpr int kCacheLine = 64;
constexpr int kMaxVectorBytes = 64;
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

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

enum class ActivationKind : uint8_t {
  kNone,
  kClamp,
  kLeakyRelu,
  kElu,
  kSigmoid,
  kHardSigmoid,
  kHardSwish,
  kSilu,
  kTanh,
  kGelu,
  kGeluTanh,
  // This is for a float output that is about to be quantized. No op can name it.
  kLowPrecisionGelu,
};

// An activation function. `alpha` and `beta` are the bounds of kClamp, and `alpha` is also the parameter of
// kLeakyRelu and kElu.
struct Activation {
  ActivationKind kind = ActivationKind::kNone;
  float alpha = 0;
  float beta = 0;
};

// The steps that turn a float value into an element of the output, in the order of these fields. The residual
// and the gate have the layout of the output.
struct Epilogue {
  const void* residual = nullptr;
  bool residual_is_float = false;
  float residual_multiplier = 1;
  Activation activation;
  // If this is set, the activated value is multiplied by it.
  const float* gate = nullptr;
  // If this is true, the residual is added at this point and not before the activation.
  bool residual_last = false;
  // The value becomes `clamp(value * multiplier + addend, output_min, output_max)`. A quantized output is
  // then rounded to the nearest integer.
  float multiplier = 1;
  float addend = 0;
  float output_min = 0;
  float output_max = 0;
  void* output = nullptr;
  bool output_is_float = false;
};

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

// A matrix of floats or quantized values. If `is_broadcast` is true, it has one value for each row.
struct ElementwiseOperand {
  const void* data = nullptr;
  bool is_float = false;
  bool is_broadcast = false;
  int64_t row_stride = 0;
  float scale = 1;
  int zero_point = 0;
};

// The elementwise kernel passes `x * factor + addend` to the epilogue. It skips a factor or an addend whose
// data is null.
struct ElementwiseParams {
  ElementwiseOperand x;
  ElementwiseOperand factor;
  ElementwiseOperand addend;
  int64_t rows;
  int64_t columns;
  int64_t output_offset;
  int64_t output_stride;
};

// Contiguous rows of quantized values. Each becomes `clamp(value * gain + bias, low, high)`, with its
// channel's gain and bias, and is rounded. The limits are from 0 to 255.
struct RequantizeParams {
  const uint8_t* x;
  int64_t rows;
  int64_t channels;
  const float* gain;
  const float* bias;
  float low;
  float high;
  uint8_t* output;
  int64_t output_stride;
};

// For each channel of some contiguous rows, the sums of `x - shift` and of its square.
struct MomentParams {
  const float* x;
  int64_t rows;
  int64_t channels;
  const float* shifts;
  float* sums;
  float* squares;
};

// The least and the greatest of some values and zero. At least one of them is not finite if a value is not.
struct Extremes {
  float low;
  float high;
};

// The input pixels that one output pixel is computed from, as offsets into a channels-last image.
struct PixelList {
  const uint8_t* image;
  const int64_t* offsets;
  int64_t count;
  int64_t channels;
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

// A matrix with any strides. It holds floats, or booleans for a mask.
template <class Element>
struct MatrixView {
  const Element* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// Packed keys, packed values and rows of scores are padded to a multiple of this.
constexpr int kMaxAttentionTile = 32;
// Attention on packed keys and values takes this many queries at once.
constexpr int kQueryBlock = 6;

// Attention for some queries of one head. A score is `scale * dot(query, key)` plus the biases, or -infinity
// if the key is masked.
struct AttentionParams {
  MatrixView<float> queries;
  MatrixView<float> keys;
  MatrixView<float> values;
  MatrixView<float> biases[2];
  // A key is masked where `bool_mask` equals `masked_value`.
  MatrixView<uint8_t> bool_mask;
  bool masked_value;
  // If this is true, query i attends only to the keys up to `first_query + i`.
  bool is_causal;
  int64_t first_query;
  int64_t query_count;
  int64_t key_count;
  int64_t head_dim;
  int64_t value_dim;
  float scale;
  // The kernel fails unless each query's highest score is above `min_row_max`. With `zero_masked_rows`, a
  // query whose keys are all masked gives zeros instead.
  float min_row_max;
  bool zero_masked_rows;
  float* output;
  int64_t output_stride;
  // These point to scratch memory. The last two have kQueryBlock rows.
  float* packed_keys;
  float* packed_values;
  float* query_block;
  float* scores;
};

// A few queries that share their keys and values, as in decoding. Each has AttentionParams of its own, whose
// keys and values are ignored. They have the same sizes and the same `scores`, with a row for each.
struct DecodingParams {
  const AttentionParams* queries;
  int count;
  // These hold floats, or the bits of float16. Each row is contiguous.
  MatrixView<void> keys;
  MatrixView<void> values;
  bool is_float16;
};

constexpr int kMaxDecodingQueries = 4;

// The 16-bit attention kernel takes this many queries at once. It skips masked keys in steps of
// kInt16KeyStep, and gives each query's softmax weights one scale for each tile of keys.
constexpr int kInt16QueryBlock = 16;
constexpr int kInt16KeyStep = 16;
constexpr int kInt16KeyTile = 256;

constexpr int64_t int16_row_stride(int64_t features) { return round_up(features, kMaxVectorBytes / 2); }
// Rows that are a power of two apart would map to the same cache sets.
constexpr int64_t int16_score_stride(int64_t keys) { return round_up(keys, kInt16KeyStep) | kInt16KeyStep; }

// All keys outside this range are masked for a query. With `is_prefix`, the range starts at the first key,
// and no key in it has a bias or a mask.
struct KeySpan {
  int begin;
  int end;
  bool is_prefix;
};

// What attention with 16-bit operands needs besides its AttentionParams, whose `scores` must have
// kInt16QueryBlock rows. A count of keys here is rounded up to a multiple of kInt16KeyStep.
struct Int16Attention {
  // There is a span for each query.
  const KeySpan* spans;
  // This is a zero for each key, followed by -infinity for each key.
  const float* prefix_masks;
  // `pack_kv_int16` writes these four. An element of the first two holds two int16.
  int32_t* keys;
  int32_t* values;
  float* key_norms;
  float* value_ranges;
  // This is scratch memory for kInt16QueryBlock quantized queries, or as many tiles of softmax weights.
  int16_t* rows;
};

// Contiguous rows of a layer norm of `x + residual`, or of an RMS norm if `is_centred` is false. `sum`
// receives `x + residual`. All pointers but `x` and `output` may be null.
struct NormParams {
  const float* x;
  const float* residual;
  const float* weight;
  const float* bias;
  float* sum;
  float* output;
  int64_t features;
  float eps;
  bool is_centred;
};

// One time step of an LSTM or a GRU, for one sample. The gates are in torch's order. The kernel updates
// `hidden` in place, and also `cell`, which only an LSTM has.
struct RecurrentStep {
  const float* input_gates;
  const float* hidden_gates;
  float* hidden;
  float* cell;
  int64_t features;
};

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
