// Linear layers from floats to floats, which quantize each row by its own range, and tables of their weights.
#pragma once

#include "layers/tail.h"
#include "layers/weights.h"

namespace turbo {

// All matrices are dense. The result is `activation(product) + residual`.
struct DynamicLinear {
  const float* x;
  int64_t rows;
  RowTransform transform;
  Weights weights;
  Activation activation;
  // Multiplies the first half of the product, once activated, by the second. Only if `can_gate`.
  bool is_gated;
  const float* residual;
  float* y;

  static bool can_gate(const WeightShape& shape) { return shape.outputs % (2 * kPanel) == 0; }
};

void multiply_dynamically(const DynamicLinear& layer);

// Writes the rows at these indices, which it checks, as they were before the transform was folded in.
void look_up_rows(const Weights& table, const RowTransform& transform, const int64_t* indices, int64_t count,
                  float* rows);

}  // namespace turbo
