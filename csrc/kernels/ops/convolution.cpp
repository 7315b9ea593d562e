// The ops of layers that take levels.
#include "layers/convolution.h"

#include "ops/images.h"
#include "ops/pointwise.h"

namespace turbo {

namespace {

std::optional<Values> residual_of(const std::optional<Tensor>& residual, double scale, int64_t zero_point) {
  return residual ? std::optional(values_of(*residual, scale, zero_point, "residual")) : std::nullopt;
}

Tensor linear(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& packed, StringHandle name,
              double alpha, double beta, std::optional<double> scale, int64_t zero_point,
              const std::optional<Tensor>& residual, double residual_scale, int64_t residual_zero_point,
              bool residual_last) {
  const Ending ending{activation_of(name, alpha, beta),
                      {scale, zero_point},
                      residual_of(residual, residual_scale, residual_zero_point),
                      residual_last};
  const Packed weights(packed);
  const WeightShape& shape = weights.weights.shape();
  require(shape.bits == 8, "linear needs 8-bit weights.");
  const Array rows = Array(x, kLevels, "x").contiguous();
  const Sizes sizes = weights.result_sizes(rows);
  const int64_t count = rows.count() / shape.inputs;
  const Image image{rows.data<uint8_t>(), grid_of(x_scale, x_zero_point), 1, 1, count, shape.inputs};
  const auto compute = [&](const Tail& tail) {
    convolve({image, {}, {count, count}, weights.weights, tail, {}});
  };
  return ending.run(sizes, contiguous_strides(sizes), compute).array.tensor();
}

void set_outputs(std::array<Axis, 2>& axes, const ImageArray& x, const std::optional<Sizes>& output_padding) {
  for (size_t index = 0; index < axes.size(); ++index) {
    Axis& axis = axes[index];
    if (!output_padding) {
      axis.output = window_count(axis, false);
      continue;
    }
    const int64_t extra = x.per_axis(*output_padding, 0, "output_padding")[index];
    require(extra < std::max(axis.stride, axis.dilation),
            "output_padding must be under the stride or the dilation.");
    axis.is_transposed = true;
    axis.output = (axis.input - 1) * axis.stride - 2 * axis.padding + axis.span() + extra;
    require(axis.output > 0, "an input of size ", axis.input, " is too small for a padding of ", axis.padding,
            ".");
  }
}

bool is_all(const Sizes& setting, int64_t value) {
  return std::all_of(setting.begin(), setting.end(), [=](int64_t entry) { return entry == value; });
}

// Whether a gate has one factor for each channel of each image.
bool gates_channels(const Array& gate, const Array& x, int64_t axes) {
  Sizes sizes = x.sizes();
  std::fill(sizes.end() - std::min(axes, x.rank()), sizes.end(), 1);
  return gate.sizes() == sizes;
}

// For a result that was not summed as it was written.
void add_all(const Image& y, ChannelSums& sums) {
  ChannelSums::Share share(&sums);
  for (int64_t offset = 0; offset < y.pixels() * y.channels; offset += y.channels) {
    share.add(&offset, 1, {0, y.channels});
  }
}

template <bool kWithMean>
auto convolution(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& packed,
                 const Sizes& stride, const Sizes& padding, const Sizes& dilation,
                 const std::optional<Sizes>& output_padding, StringHandle name, double alpha, double beta,
                 std::optional<double> scale, int64_t zero_point, const std::optional<Tensor>& residual,
                 double residual_scale, int64_t residual_zero_point, bool residual_last,
                 const std::optional<Tensor>& gate, double gated_scale, int64_t gated_zero_point)
    -> std::conditional_t<kWithMean, std::tuple<Tensor, Tensor>, Tensor> {
  const Ending ending{activation_of(name, alpha, beta),
                      {scale, zero_point},
                      residual_of(residual, residual_scale, residual_zero_point),
                      residual_last};
  require(!kWithMean || scale.has_value(), "convolution_with_mean gives levels, so it needs a scale.");
  const Packed weights(packed);
  const WeightShape& shape = weights.weights.shape();
  require(shape.window_axes > 0, "a convolution cannot take the weights of a linear layer.");

  Values levels{Array(x, kLevels, "x"), grid_of(x_scale, x_zero_point)};
  std::optional<Array> factors;
  Gate channel_gate;
  if (gate) {
    const Values given{Array(*gate, kFloats, "gate"), {}};
    const Grid gated = grid_of(gated_scale, gated_zero_point);
    const bool is_pointwise = shape.taps() == 1 && is_all(stride, 1) && is_all(padding, 0) && !output_padding;
    if (is_pointwise && shape.groups == 1 && gates_channels(given.array, levels.array, shape.window_axes)) {
      factors = given.array.contiguous();
      channel_gate = {factors->data<float>(), gated};
    } else {
      levels = combined(levels, &given, nullptr, {}, Wanted(gated));
    }
  }

  const ImageArray input(levels, shape.window_axes);
  require(input.image().channels == shape.groups * shape.inputs, "the layer takes ",
          shape.groups * shape.inputs, " channels, but x has the sizes ", levels.array.sizes(), ".");
  const Sizes taps = shape.window_axes == 2 ? Sizes{shape.height, shape.width} : Sizes{shape.width};
  std::array<Axis, 2> axes = input.windows(taps, stride, padding, dilation);
  set_outputs(axes, input, output_padding);
  const Sizes sizes = input.sizes_for(shape.outputs, axes[0].output, axes[1].output);

  std::optional<ChannelSums> sums;
  const Values y = ending.run(sizes, input.strides_for(sizes), [&](const Tail& tail) {
    if (kWithMean && !tail.output.is_float) {
      sums.emplace(Image{static_cast<uint8_t*>(tail.output.data), tail.output.grid, input.image().batch,
                         axes[0].output, axes[1].output, shape.outputs});
    }
    convolve({input.image(), axes[0], axes[1], weights.weights, tail, channel_gate, sums ? &*sums : nullptr});
  });
  if constexpr (kWithMean) {
    const ImageArray result(y, shape.window_axes);
    if (!sums) {
      add_all(result.image(), sums.emplace(result.image()));
    }
    const Sizes mean_sizes = result.sizes_for(result.image().channels, 1, 1);
    const Array means = Array::empty(mean_sizes, kFloats, result.strides_for(mean_sizes));
    sums->write_means(means.data<float>());
    return {y.array.tensor(), means.tensor()};
  } else {
    return y.array.tensor();
  }
}

#define JITQUANT_TAIL_SCHEMA                                                                                 \
  JITQUANT_ACTIVATION_SCHEMA ", " JITQUANT_OUTPUT_SCHEMA                                                     \
                             ", Tensor? residual=None, float residual_scale=1., int residual_zero_point=0, " \
                             "bool residual_last=False"
#define JITQUANT_CONVOLUTION_SCHEMA                                       \
  JITQUANT_OPERAND_SCHEMA("x")                                            \
  ", Tensor packed, int[] stride, int[] padding, int[] dilation, int[]? " \
  "output_padding, " JITQUANT_TAIL_SCHEMA                                 \
  ", Tensor? gate=None, float gated_scale=1., int gated_zero_point=0"

const Op kOps[] = {
    {"linear(" JITQUANT_OPERAND_SCHEMA("x") ", Tensor packed, " JITQUANT_TAIL_SCHEMA ") -> Tensor",
     TORCH_BOX(&linear)},
    {"convolution(" JITQUANT_CONVOLUTION_SCHEMA ") -> Tensor", TORCH_BOX(&convolution<false>)},
    {"convolution_with_mean(" JITQUANT_CONVOLUTION_SCHEMA ") -> (Tensor, Tensor)",
     TORCH_BOX(&convolution<true>)},
};

}  // namespace

}  // namespace turbo
