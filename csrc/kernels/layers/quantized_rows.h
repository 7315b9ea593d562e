// A block of dynamically quantized rows, in scratch memory.
#pragma once

#include "layers/dynamic_linear.h"
#include "layers/isa.h"

namespace turbo {

class QuantizedRows {
 public:
  QuantizedRows(const DynamicLinearLayer& layer, int64_t capacity)
      : QuantizedRows(layer, capacity, layer.weights.shape().bits == 4) {}

  // Weights of 4 bits need signed rows.
  QuantizedRows(const DynamicLinearLayer& layer, int64_t capacity, bool is_signed)
      : features_(layer.transform.features),
        padded_features_(round_up(features_, kHadamardBlock)),
        // Rows that are a power of two apart would map to the same cache sets.
        row_stride_(padded_features_ + kMaxVectorBytes),
        groups_(is_signed ? divide_up(features_, kInt4GroupSize) : 0),
        step_(std::clamp<int64_t>(kFloatsPerStep / padded_features_, 1, capacity)),
        k_segment_{0, 0, static_cast<int>(divide_up(features_, kKR)), 0, 1},
        floats_(step_ * (padded_features_ + (layer.norm == nullptr ? 0 : features_))),
        quantized_(capacity * row_stride_),
        scales_and_sums_(capacity * (1 + groups_)),
        input_rows_(capacity),
        output_offsets_(capacity),
        workspace_(gemm_workspace_bytes(capacity, k_segment_.k_groups)) {
    for (int64_t row = 0; row < step_; ++row) {
      std::fill_n(floats_.data() + row * padded_features_ + features_, padded_features_ - features_, 0.F);
    }
    for (int64_t row = 0; row < capacity; ++row) {
      input_rows_[row] = &quantized_[row * row_stride_];
      output_offsets_[row] = row * layer.outputs();
    }
  }

  // Quantizes all the rows of a layer that has the same weights and at most `capacity` rows.
  MBlock quantize(const DynamicLinearLayer& layer) {
    const Kernels& isa = kernels();
    float* row_scales = scales_and_sums_.data();
    float* group_sums = row_scales + layer.rows;
    for (int64_t first = 0; first < layer.rows; first += step_) {
      const int64_t count = std::min(step_, layer.rows - first);
      const float* x = layer.x + first * features_;
      if (layer.norm != nullptr) {
        NormParams norm = *layer.norm;
        norm.x = x;
        x = norm.output = floats_.data() + step_ * padded_features_;
        // A row that is not finite stays so, and its scale then is NaN.
        isa.normalize(norm, count);
      }
      isa.quantize_rows({x, count, layer.transform, floats_.data(), &quantized_[first * row_stride_],
                         row_stride_, row_scales + first});
    }
    for (int64_t row = 0; groups_ > 0 && row < layer.rows; ++row) {
      isa.sum_int4_groups(&quantized_[row * row_stride_], groups_, group_sums + row * groups_);
    }
    return {input_rows_.data(),
            output_offsets_.data(),
            static_cast<int>(layer.rows),
            &k_segment_,
            1,
            row_scales,
            group_sums,
            row_stride_,
            workspace_.data()};
  }

 private:
  // A step normalizes, transforms and quantizes as many rows as stay in the L1 cache.
  static constexpr int64_t kFloatsPerStep = 2048;

  const int64_t features_;
  const int64_t padded_features_;
  const int64_t row_stride_;
  const int64_t groups_;
  const int64_t step_;
  const KSegment k_segment_;
  // This holds a step's transformed rows, followed by its normalized rows.
  Scratch<float> floats_;
  Scratch<uint8_t> quantized_;
  // This holds the scale of each row, followed by the group sums of each row.
  Scratch<float> scales_and_sums_;
  Scratch<const uint8_t*> input_rows_;
  Scratch<int64_t> output_offsets_;
  Scratch<uint8_t> workspace_;
};

}  // namespace turbo
