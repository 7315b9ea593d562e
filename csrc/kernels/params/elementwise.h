// The parameters of the kernels that work on single values or rows, without a GEMM.
#pragma once

#include <cstdint>

namespace turbo {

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

}  // namespace turbo
