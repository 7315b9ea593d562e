#include "layers/dynamic_linear.h"

#include "layers/gemm_partition.h"
#include "layers/require.h"

namespace turbo {

namespace {

// A block of dynamically quantized rows.
class QuantizedRows {
 public:
  QuantizedRows(const DynamicLinearLayer& layer, int64_t capacity)
      : layer_(layer),
        padded_features_(round_up(layer.transform.features, kHadamardBlock)),
        // Rows that are a power of two apart would map to the same cache sets.
        row_stride_(padded_features_ + kMaxVectorBytes),
        groups_(layer.weights.shape().bits == 4 ? divide_up(layer.transform.features, kInt4GroupSize) : 0),
        k_segment_{0, 0, static_cast<int>(divide_up(layer.transform.features, kKR)), 0, 1},
        transformed_(padded_features_),
        quantized_(capacity * row_stride_),
        scales_and_sums_(capacity * (1 + groups_)),
        input_rows_(capacity),
        output_offsets_(capacity),
        workspace_(gemm_workspace_bytes(capacity, k_segment_.k_groups)) {
    std::fill(transformed_.data() + layer.transform.features, transformed_.data() + padded_features_, 0.F);
  }

  MBlock quantize(Range rows, int64_t outputs) {
    const Kernels& isa = kernels();
    float* row_scales = scales_and_sums_.data();
    float* group_sums = row_scales + rows.size();
    for (int64_t index = 0; index < rows.size(); ++index) {
      const int64_t row = rows.begin + index;
      uint8_t* quantized = &quantized_[index * row_stride_];
      isa.transform_row(layer_.x + row * layer_.transform.features, layer_.transform, transformed_.data());
      row_scales[index] = isa.quantize_row(transformed_.data(), padded_features_, quantized);
      isa.sum_int4_groups(quantized, groups_, group_sums + index * groups_);
      input_rows_[index] = quantized;
      output_offsets_[index] = row * outputs;
    }
    return {input_rows_.data(),
            output_offsets_.data(),
            static_cast<int>(rows.size()),
            &k_segment_,
            1,
            row_scales,
            group_sums,
            row_stride_,
            workspace_.data()};
  }

 private:
  const DynamicLinearLayer& layer_;
  const int64_t padded_features_;
  const int64_t row_stride_;
  const int64_t groups_;
  const KSegment k_segment_;
  Scratch<float> transformed_;
  Scratch<uint8_t> quantized_;
  // This holds the scale of each row, followed by the group sums of each row.
  Scratch<float> scales_and_sums_;
  Scratch<const uint8_t*> input_rows_;
  Scratch<int64_t> output_offsets_;
  Scratch<uint8_t> workspace_;
};

// Returns the GEMMs that compute some output channels. A gated layer has two, and the epilogue of the second
// multiplies by what the first wrote to the output.
std::vector<GemmParams> gemms_of(const DynamicLinearLayer& layer, Range channels) {
  const QParams input{1, kDynamicZeroPoint};
  const OutputView y{layer.y, true, {}};
  const InputView residual{layer.residual, true, {}};
  GemmParams first =
      make_gemm_params(input, {layer.activation, y, layer.is_gated ? InputView{} : residual, true});
  first.nr_blocks = layer.weights.nr_blocks(0, channels);
  first.output_base = channels.begin;
  if (!layer.is_gated) {
    return {first};
  }
  const int64_t half = layer.weights.shape().outputs / 2;
  GemmParams second = make_gemm_params(input, {{}, y, residual});
  second.epilogue.gate = layer.y;
  second.epilogue.residual_last = true;
  second.nr_blocks = layer.weights.nr_blocks(0, {half + channels.begin, half + channels.end});
  second.output_base = channels.begin;
  return {first, second};
}

}  // namespace

void run_dynamic_linear(const DynamicLinearLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t outputs = shape.outputs / (layer.is_gated ? 2 : 1);
  const auto run_gemm = shape.bits == 4 ? kernels().gemm_int4 : kernels().gemm_int8;
  // Threads that split the channels each quantize every row, which is faster than synchronizing.
  for_each_partition(layer.rows, outputs, shape, true, [&](const GemmPartition& partition) {
    const int64_t block_rows = partition.block_rows(shape.inputs);
    std::vector<GemmParams> gemms = gemms_of(layer, partition.channels);
    QuantizedRows rows(layer, block_rows);
    for (int64_t first = partition.rows.begin; first < partition.rows.end; first += block_rows) {
      const MBlock m_block =
          rows.quantize({first, std::min(partition.rows.end, first + block_rows)}, outputs);
      for (GemmParams gemm : gemms) {
        gemm.m_blocks = &m_block;
        gemm.m_block_count = 1;
        run_gemm(gemm);
      }
    }
  });
}

void run_embedding(const PackedWeights& weights, const RowTransform& transform, const int64_t* indices,
                   int64_t count, float* rows) {
  const int64_t height = weights.shape().outputs;
  const int64_t features = transform.features;
  for (const int64_t* index = indices; index != indices + count; ++index) {
    require(*index >= 0 && *index < height, "index ", *index, " is out of range for an embedding of ", height,
            " rows.");
  }
  parallel_run(4 * count * features, [&](Shard shard) {
    const Range range = shard.range_of(count);
    for (int64_t index = range.begin; index < range.end; ++index) {
      float* row = rows + index * features;
      weights.read_row(indices[index], row);
      // The Hadamard rotation is its own inverse.
      if (transform.is_rotated) {
        kernels().transform_row(row, {nullptr, true, features}, row);
      }
      if (transform.factors != nullptr) {
        kernels().transform_row(row, {transform.factors, false, features}, row);
      }
    }
  });
}

}  // namespace turbo
