#include "layers/dynamic_linear.h"

#include "layers/gemm_partition.h"
#include "layers/quantized_rows.h"
#include "layers/require.h"

namespace turbo {

namespace {

// Computes some output channels for all the rows of a layer. A gated layer takes two GEMMs, and the epilogue
// of the second multiplies by what the first wrote to the output.
void run_block(const DynamicLinearLayer& layer, Range channels, QuantizedRows& rows) {
  const MBlock m_block = rows.quantize(layer);
  const auto run_gemm = [&](GemmParams& gemm, int64_t first_output) {
    gemm.nr_blocks = layer.weights.nr_blocks(0, {first_output + channels.begin, first_output + channels.end});
    gemm.output_base = channels.begin;
    gemm.m_blocks = &m_block;
    gemm.m_block_count = 1;
    (layer.weights.shape().bits == 4 ? kernels().gemm_int4 : kernels().gemm_int8)(gemm);
  };
  const QParams input{1, kDynamicZeroPoint};
  const OutputView y{layer.y, true, {}};
  const InputView residual{layer.residual, true, {}};
  GemmParams first =
      make_gemm_params(input, {layer.activation, y, layer.is_gated ? InputView{} : residual, true});
  run_gemm(first, 0);
  if (layer.is_gated) {
    GemmParams second = make_gemm_params(input, {{}, y, residual});
    second.epilogue.gate = layer.y;
    second.epilogue.residual_last = true;
    run_gemm(second, layer.outputs());
  }
}

// Returns the layer for at most `count` rows from `first` up to `end`.
DynamicLinearLayer rows_of(DynamicLinearLayer layer, int64_t first, int64_t count, int64_t end) {
  const auto skip_rows = [=](auto*& matrix, int64_t width) {
    matrix += matrix == nullptr ? 0 : first * width;
  };
  skip_rows(layer.x, layer.transform.features);
  skip_rows(layer.residual, layer.outputs());
  skip_rows(layer.y, layer.outputs());
  layer.rows = std::min(count, end - first);
  return layer;
}

}  // namespace

void run_dynamic_linear(const DynamicLinearLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  // Threads that split the channels each quantize every row, which is faster than synchronizing.
  for_each_partition(layer.rows, layer.outputs(), shape, true, [&](const GemmPartition& partition) {
    const int64_t block_rows = partition.block_rows(shape.inputs);
    QuantizedRows rows(layer, block_rows);
    for (int64_t first = partition.rows.begin; first < partition.rows.end; first += block_rows) {
      run_block(rows_of(layer, first, block_rows, partition.rows.end), partition.channels, rows);
    }
  });
}

void run_feed_forward(DynamicLinearLayer hidden, DynamicLinearLayer last) {
  // A thread reads all the weights for its rows, so it needs this many to be bound by arithmetic.
  constexpr int64_t kMinRowsPerThread = 32;
  if (hidden.activation.kind == ActivationKind::kGelu) {
    hidden.activation.kind = ActivationKind::kLowPrecisionGelu;
  }
  const int64_t width = hidden.outputs();
  const int64_t cycles =
      gemm_cycles(last.rows, hidden.weights.shape()) + gemm_cycles(last.rows, last.weights.shape());
  if (last.rows < kMinRowsPerThread * threads_for(cycles)) {
    const Scratch<float> between(last.rows * width);
    last.x = hidden.y = between.data();
    run_dynamic_linear(hidden);
    return run_dynamic_linear(last);
  }
  last.x = hidden.y = nullptr;
  parallel_run_with_stealing(cycles, last.rows / (2 * kMinRowsPerThread), [&](Shard shard) {
    const GemmPartition partition{shard.range_of(last.rows, kernels().mr), {}};
    const int64_t block_rows = partition.block_rows(std::max(width, hidden.transform.features));
    const Scratch<float> between(block_rows * width);
    QuantizedRows hidden_rows(hidden, block_rows);
    QuantizedRows last_rows(last, block_rows);
    for (int64_t first = partition.rows.begin; first < partition.rows.end; first += block_rows) {
      DynamicLinearLayer hidden_block = rows_of(hidden, first, block_rows, partition.rows.end);
      DynamicLinearLayer last_block = rows_of(last, first, block_rows, partition.rows.end);
      last_block.x = hidden_block.y = between.data();
      run_block(hidden_block, {0, width}, hidden_rows);
      run_block(last_block, {0, last.outputs()}, last_rows);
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
      // Token types and padding come in long runs.
      if (index > range.begin && indices[index] == indices[index - 1]) {
        std::copy_n(row - features, features, row);
        continue;
      }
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
