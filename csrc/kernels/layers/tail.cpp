#include "layers/tail.h"

#include <algorithm>
#include <cmath>

namespace turbo {

Finish finish_of(const Activation& activation, const Output& output) {
  Finish finish;
  finish.activation = activation;
  finish.result = output.data;
  finish.result_is_float = output.is_float;
  finish.low = output.is_float ? -INFINITY : 0;
  finish.high = output.is_float ? INFINITY : 255;
  if (!output.is_float) {
    finish.gain = 1 / output.grid.scale;
    finish.offset = static_cast<float>(output.grid.zero_point);
  }
  return finish;
}

namespace {

// Results are clamped to the grid anyway, so a clamp before that costs nothing.
void merge_clamp(Finish& finish) {
  const auto limit = [&](float value) {
    return std::clamp(value * finish.gain + finish.offset, finish.low, finish.high);
  };
  const float low = limit(finish.activation.alpha);
  finish.high = limit(finish.activation.beta);
  finish.low = low;
  finish.activation = {};
}

// With no curve between them, the output's grid becomes part of the weights' scales.
void merge_grid(Product& product) {
  Finish& finish = product.finish;
  product.scale_gain *= finish.gain;
  product.bias_gain = finish.gain;
  product.bias_offset = finish.offset;
  finish.residual_gain *= finish.gain;
  finish.gain = 1;
  finish.offset = 0;
}

}  // namespace

Product product_of(const Grid& input, const Tail& tail) {
  Product product{};
  product.zero_point = input.zero_point;
  product.scale_gain = input.scale;
  product.bias_gain = 1;

  Finish& finish = product.finish = finish_of(tail.activation, tail.output);
  const Input& residual = tail.residual;
  const Grid residual_grid = residual.is_float ? Grid{} : residual.grid;
  if (residual.data != nullptr) {
    finish.residual = residual.data;
    finish.residual_is_float = residual.is_float;
    finish.residual_gain = residual_grid.scale;
    finish.residual_last = tail.residual_last && tail.activation.curve != Curve::kNone;
  }
  if (finish.activation.curve == Curve::kClamp && !finish.residual_last) {
    merge_clamp(finish);
  }
  if (finish.activation.curve == Curve::kNone) {
    merge_grid(product);
  }
  if (residual.data != nullptr) {
    const float residual_zero = finish.residual_gain * static_cast<float>(residual_grid.zero_point);
    if (finish.residual_last) {
      finish.offset -= residual_zero * finish.gain;
    } else {
      product.bias_offset -= residual_zero;
    }
  }
  return product;
}

}  // namespace turbo
