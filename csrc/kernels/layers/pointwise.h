// Ops on each element of tensors of any rank and strides.
#pragma once

#include "layers/require.h"
#include "layers/tail.h"

namespace turbo {

// Strides are in elements, with one for each axis of the result, and 0 where the values broadcast.
struct Strided {
  Input values;
  Sizes strides;
};

// The result is `activation(x * factor + addend)`, where the last two may have no data.
struct Pointwise {
  Sizes sizes;
  Strided x;
  Strided factor;
  Strided addend;
  Activation activation;
  Output y;
  Sizes y_strides;
};

void compute_pointwise(const Pointwise& task);

// Copies elements of 1, 2, 4 or 8 bytes.
void copy_elements(const Sizes& sizes, int64_t element_bytes, const void* source, const Sizes& source_strides,
                   void* target, const Sizes& target_strides);

// Replaces each of `count` dense levels by its entry in a table of 256.
void look_up_levels(const uint8_t* x, int64_t count, const uint8_t* table, uint8_t* y);

int64_t element_count(const Sizes& sizes);

// Dense strides, with the axes in the order that `model` has them in memory.
Sizes dense_strides(const Sizes& sizes, const Sizes& model);

}  // namespace turbo
