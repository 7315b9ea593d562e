// What layers/ asks of an instruction set: plain descriptions of work, and the table of kernels that do it.
// Nothing here is checked. Every set gives the same bits, unless a kernel says otherwise.
#pragma once

#include <cstdint>

namespace turbo {

// A quad is the four neighbouring bytes that one lane of a dot product takes. A panel is the weights of 16
// output channels, stored as one line after another. A line has one quad of each channel.
constexpr int kQuad = 4;
constexpr int kPanel = 16;
constexpr int kLine = kPanel * kQuad;
constexpr int kWidestVector = 64;
// The most channels that a kernel takes at once.
constexpr int kWideStrip = 4 * kPanel;

// A panel of 4-bit weights has five lines for each group of 32 features. Four hold two quads each, the
// earlier in the low half of each byte. The fifth has each channel's zero point and scale, as bfloat16.
constexpr int kGroup = 32;
constexpr int kGroupLines = 5;

// Smaller products gain nothing from a matrix unit.
constexpr int kLeastUnitRows = 6;
constexpr int kLeastUnitQuads = 16;

constexpr int kRotationBlock = 64;
// The level of zero in a row that is quantized by its own range.
constexpr int kRowZeroPoint = 128;

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

enum class Curve : uint8_t {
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
};

struct Activation {
  Curve curve = Curve::kNone;
  float alpha = 0;
  float beta = 0;
};

// What becomes of a value, in this order. The residual and the gate are laid out like the result.
struct Finish {
  const void* residual = nullptr;
  bool residual_is_float = false;
  float residual_gain = 1;
  Activation activation;
  const float* gate = nullptr;
  // Adds the residual here instead.
  bool residual_last = false;
  float gain = 1;
  float offset = 0;
  float low = 0;
  float high = 0;
  void* result = nullptr;
  bool result_is_float = false;
};

// Neighbouring quads of a row, which begin `offset` bytes from its source and cover some taps of the window.
struct Run {
  int64_t offset;
  int first_quad;
  int quads;
  int first_tap;
  int end_tap;
};

// Rows that meet the same weights. A target is the index of a row's first channel in the result.
struct Span {
  const uint8_t* const* sources;
  const int64_t* targets;
  int rows;
  const Run* runs;
  int run_count;
  // For rows that were quantized by their own ranges.
  const float* steps = nullptr;
  // For 4-bit weights: the sum of the signed levels of each group of each row.
  const float* group_sums = nullptr;
  // Unless it is zero, each row is so many bytes after the last and is one run, and there is no other span.
  int64_t pitch = 0;
};

// Whole panels, of which the last may be partly used. Row t of `tap_sums` adds up the taps before t.
struct Panels {
  const int8_t* lines;
  int64_t lines_per_panel;
  const float* scale;
  const float* bias;
  const int32_t* tap_sums;
  int64_t tap_sums_pitch;
  int64_t channels;
  bool is_pair_safe;
};

// Finishes `sum * scale * scale_gain + bias * bias_gain + bias_offset` for each row and channel.
struct Product {
  const Span* spans;
  int span_count;
  Panels panels;
  int64_t source_shift;
  int64_t target_shift;
  int zero_point;
  float scale_gain;
  float bias_gain;
  float bias_offset;
  Finish finish;
};

// Four pixels whose channels become the four bytes of a row of quads.
struct QuadSources {
  const uint8_t* pixels[kQuad];
};

// Takes `channels` channels from `first_channel` on, and writes them every `pitch` bytes. It reads nothing
// across `end`, if that is set, and may write four vectors past the last row.
struct Interleaving {
  const QuadSources* sources;
  int64_t count;
  int64_t first_channel;
  int channels;
  const uint8_t* end;
  uint8_t* quads;
  int64_t pitch;
};

// The windows that have a depthwise kernel of their own: squares, whose taps are neighbours.
struct SquareWindow {
  int taps;
  int stride;
};
constexpr SquareWindow kSquareWindows[] = {{3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}};
constexpr int kMostSlidingPixels = 56;

// A rectangle of a depthwise layer's output, at most kMostSlidingPixels wide. Each of its rows has one source
// for each row of the window. A source is a whole row of the input, and a panel may be read past its end.
struct Sliding {
  // An index into kSquareWindows.
  int window;
  const uint8_t* const* sources;
  const int64_t* targets;
  int64_t height;
  int64_t width;
  // Where the first window starts, which may be in the padding.
  int64_t first_column;
  int64_t input_width;
};

// A matrix of floats or levels. A `repeated` one has one value for each row.
struct Operand {
  const void* data = nullptr;
  bool is_float = false;
  bool is_repeated = false;
  int64_t pitch = 0;
  float scale = 1;
  int zero_point = 0;
};

// Finishes `x * factor + addend`, where the last two may have no data.
struct Combination {
  Operand x;
  Operand factor;
  Operand addend;
  int64_t rows;
  int64_t columns;
  int64_t target;
  int64_t target_pitch;
};

struct Pixels {
  const uint8_t* image;
  const int64_t* offsets;
  int64_t count;
  int64_t channels;
};

// How a row of floats is transformed before it is quantized: by `factors`, if any, and then by rotation.
struct RowTransform {
  const float* factors;
  bool is_rotated;
  int64_t features;
};

// Floats, or booleans for a mask, with any strides.
template <class Element>
struct Matrix {
  const Element* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// Packed keys and values, and rows of scores, are padded to a multiple of this.
constexpr int kWidestTile = 32;
constexpr int kQueryBlock = 6;

// Some queries of one head. A score is `scale * query . key` plus the biases, or -infinity where it is
// hidden.
struct Attention {
  Matrix<float> queries;
  Matrix<float> keys;
  Matrix<float> values;
  Matrix<float> biases[2];
  // A key is hidden where this is `hiding_flag`.
  Matrix<uint8_t> flags;
  bool hiding_flag;
  // If so, query i sees only the keys up to `first_query + i`.
  bool is_causal;
  int64_t first_query;
  int64_t query_count;
  int64_t key_count;
  int64_t features;
  int64_t value_features;
  float scale;
  // Each query's highest score must be above this. If it is -infinity, the query may give zeros instead.
  float least_top;
  bool blind_gives_zeros;
  float* result;
  int64_t result_pitch;
  // Scratch. The last two have kQueryBlock rows.
  float* packed_keys;
  float* packed_values;
  float* block_of_queries;
  float* scores;
};

// One row of a layer norm, or of an RMS norm, of `x + residual`. Only `x` and `result` are required.
struct Normalization {
  const float* x;
  const float* residual;
  const float* weight;
  const float* bias;
  float* sum;
  float* result;
  int64_t features;
  float eps;
  bool is_centred;
};

// One sample's step of an LSTM or a GRU. Gates come in torch's order. Only an LSTM has a cell, which is
// updated.
struct RecurrentStep {
  const float* input_gates;
  const float* hidden_gates;
  float* hidden;
  float* cell;
  int64_t features;
};

struct Kernels {
  const char* name;
  int tile_rows;
  // If so, `multiply` is several times faster for a span that has a pitch.
  bool has_matrix_unit;

  void (*multiply)(const Product& product);
  // A row has a quad for each channel, and a run is one quad.
  void (*multiply_depthwise)(const Product& product);
  // The product has no spans.
  void (*slide_depthwise)(const Product& product, const Sliding& task);
  // Rows are signed, and have no runs.
  void (*multiply_4bit)(const Product& product);
  void (*interleave)(const Interleaving& task);
  // Gives the count of multiply-adds that it did.
  int64_t (*multiply_at_peak)(int64_t rounds);

  void (*combine)(const Combination& task, const Finish& finish);

  void (*maximum_of)(const Pixels& pixels, uint8_t* maxima);
  // Takes at most 2^23 pixels at a time.
  void (*add_up)(const Pixels& pixels, int64_t* sums);
  // Finishes the sum of `weight * (level - zero_point)`.
  void (*blend)(const Pixels& pixels, const float* weights, int zero_point, const Finish& finish,
                int64_t target);

  // `y` may be `x`.
  void (*transform_row)(const float* x, const RowTransform& transform, float* y);
  // Gives the row's step, or NaN. The features are a multiple of kRotationBlock.
  float (*quantize_row)(const float* x, int64_t features, uint8_t* levels);
  // Makes the levels signed, and adds up each group.
  void (*sum_groups)(uint8_t* levels, int64_t groups, float* sums);

  // Gives the largest magnitude among the keys, or infinity unless all keys and values are finite.
  float (*pack_keys)(const Attention& task);
  // These three give false, and no result, where they meet NaN or infinity. The second packs nothing, and
  // needs contiguous rows of queries, keys and values.
  bool (*attend)(const Attention& task, float largest_key);
  bool (*attend_directly)(const Attention& task);
  bool (*normalize)(const Normalization& row);
  // Rotary embedding of one row of `2 * half` features.
  void (*turn_pairs)(const float* x, const float* cos, const float* sin, int64_t half, float* y);
  void (*step_lstm)(const RecurrentStep& step);
  void (*step_gru)(const RecurrentStep& step);
};

}  // namespace turbo
