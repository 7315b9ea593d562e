#include "layers/dynamic_linear.h"

#include "layers/require.h"
#include "layers/sharing.h"

namespace turbo {

namespace {

// A block of rows, quantized.
class Rows {
 public:
  Rows(const DynamicLinear& layer, int64_t capacity)
      : layer_(layer),
        padded_features_(round_up(layer.transform.features, kRotationBlock)),
        // Rows that are a power of two apart would compete for one place in the cache.
        pitch_(padded_features_ + kWidestVector),
        groups_(layer.weights.shape().bits == 4 ? divide_up(layer.transform.features, kGroup) : 0),
        run_{0, 0, static_cast<int>(divide_up(layer.transform.features, kQuad)), 0, 1},
        transformed_(padded_features_),
        levels_(capacity * pitch_),
        numbers_(capacity * (1 + groups_)),
        sources_(capacity),
        targets_(capacity) {
    std::fill(transformed_.data() + layer.transform.features, transformed_.data() + padded_features_, 0.F);
  }

  Span quantize(Range rows, int64_t outputs) {
    const Kernels& set = kernels();
    float* steps = numbers_.data();
    float* group_sums = steps + rows.size();
    for (int64_t index = 0; index < rows.size(); ++index) {
      const int64_t row = rows.begin + index;
      uint8_t* levels = &levels_[index * pitch_];
      set.transform_row(layer_.x + row * layer_.transform.features, layer_.transform, transformed_.data());
      steps[index] = set.quantize_row(transformed_.data(), padded_features_, levels);
      set.sum_groups(levels, groups_, group_sums + index * groups_);
      sources_[index] = levels;
      targets_[index] = row * outputs;
    }
    return {sources_.data(), targets_.data(), static_cast<int>(rows.size()), &run_, 1, steps,
            group_sums,      pitch_};
  }

 private:
  const DynamicLinear& layer_;
  const int64_t padded_features_;
  const int64_t pitch_;
  const int64_t groups_;
  const Run run_;
  Scratch<float> transformed_;
  Scratch<uint8_t> levels_;
  // Each row's step, and then the sums of its groups.
  Scratch<float> numbers_;
  Scratch<const uint8_t*> sources_;
  Scratch<int64_t> targets_;
};

// The products that make some channels of the result. The second half of a gated layer is multiplied by
// what the first has left there.
std::vector<Product> products_of(const DynamicLinear& layer, Range channels) {
  const Grid rows{1, kRowZeroPoint};
  const Output y{layer.y, true, {}};
  const Input residual{layer.residual, true, {}};
  Product first = product_of(rows, {layer.activation, y, layer.is_gated ? Input{} : residual, true});
  first.panels = layer.weights.panels(0, channels);
  first.target_shift = channels.begin;
  if (!layer.is_gated) {
    return {first};
  }
  const int64_t half = layer.weights.shape().outputs / 2;
  Product second = product_of(rows, {{}, y, residual});
  second.finish.gate = layer.y;
  second.finish.residual_last = true;
  second.panels = layer.weights.panels(0, {half + channels.begin, half + channels.end});
  second.target_shift = channels.begin;
  return {first, second};
}

}  // namespace

void multiply_dynamically(const DynamicLinear& layer) {
  const WeightShape& shape = layer.weights.shape();
  const int64_t outputs = shape.outputs / (layer.is_gated ? 2 : 1);
  const auto multiply = shape.bits == 4 ? kernels().multiply_4bit : kernels().multiply;
  // Threads that split the channels each quantize every row, which is quicker than waiting for each other.
  for_each_part(layer.rows, outputs, shape, true, [&](const Part& part) {
    const int64_t block_rows = part.block_rows(shape.inputs);
    std::vector<Product> products = products_of(layer, part.channels);
    Rows rows(layer, block_rows);
    for (int64_t first = part.rows.begin; first < part.rows.end; first += block_rows) {
      const Span span = rows.quantize({first, std::min(part.rows.end, first + block_rows)}, outputs);
      for (Product product : products) {
        product.spans = &span;
        product.span_count = 1;
        multiply(product);
      }
    }
  });
}

void look_up_rows(const Weights& table, const RowTransform& transform, const int64_t* indices, int64_t count,
                  float* rows) {
  const int64_t height = table.shape().outputs;
  const int64_t features = transform.features;
  for (const int64_t* index = indices; index != indices + count; ++index) {
    require(*index >= 0 && *index < height, "index ", *index, " is out of range for a table of ", height,
            " rows.");
  }
  in_parallel(4 * count * features, [&](Share share) {
    const Range own = share.of(count);
    for (int64_t index = own.begin; index < own.end; ++index) {
      float* row = rows + index * features;
      table.read_row(indices[index], row);
      // A rotation is its own inverse.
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
