// Checks the groups of arguments that many ops have.
#pragma once

#include <optional>

#include "layers/weights.h"
#include "ops/array.h"

// Parts of schemas.
#define JITQUANT_OPERAND_SCHEMA(name) "Tensor " name ", float " name "_scale, int " name "_zero_point"
#define JITQUANT_ACTIVATION_SCHEMA "str activation, float alpha, float beta"
#define JITQUANT_OUTPUT_SCHEMA "float? scale, int zero_point"

namespace turbo {

// The text of a handle, which this frees. Ops take handles, as torch leaks the std::string that it would
// make.
std::string take_text(StringHandle handle);

Activation activation_of(StringHandle name, double alpha, double beta);

Grid grid_of(double scale, int64_t zero_point);

// Floats, or levels with their grid.
struct Values {
  Array array;
  Grid grid;

  Input input() const { return {array.data(), array.dtype() == kFloats, grid}; }
  Output output() const { return {array.data(), array.dtype() == kFloats, grid}; }
};

// Takes levels or floats.
Values values_of(const Tensor& tensor, double scale, int64_t zero_point, const char* name);

// What an op is asked to give: levels on a grid, or else floats.
class Wanted {
 public:
  Wanted() = default;
  explicit Wanted(const Grid& grid) : grid_(grid) {}
  Wanted(std::optional<double> scale, int64_t zero_point);

  Values make(const Sizes& sizes, const Sizes& strides) const;

 private:
  std::optional<Grid> grid_;
};

// A packed tensor, and the view of it that lives no longer.
struct Packed {
  Array bytes;
  Weights weights;

  explicit Packed(const Tensor& tensor);

  // The sizes of a linear layer's result. Refuses other weights, and rows of another width.
  Sizes result_sizes(const Array& rows) const;
};

}  // namespace turbo
