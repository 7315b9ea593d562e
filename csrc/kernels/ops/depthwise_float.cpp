// The ops for a depthwise convolution in floats, alone or after a quantized 1x1 convolution.
#include "layers/depthwise_float.h"

#include "ops/exported.h"
#include "ops/images.h"

namespace turbo {

namespace {

// The rows that a band reads are held at once, so a window's settings are limited.
constexpr int64_t kMaxWindowSetting = 128;

using Results = std::tuple<Tensor, std::optional<Tensor>>;

// The arguments that both ops end with.
struct Depthwise {
  const Tensor& weight;
  const Tensor& bias;
  const Sizes& stride;
  const Sizes& padding;
  const Sizes& dilation;
  Activation activation;
  OutputSpec output_spec;
  bool with_mean;

  Results run(const MaybeQuantized& x, const PackedWeights* expansion,
              Activation expansion_activation) const {
    const Array weights = Array(weight, kFloat32, "weight").contiguous();
    require(weights.rank() <= 3, "a window has at most two axes here, but weight has the sizes ",
            weights.sizes(), ".");
    const ImageArray input(x, weights.rank() - 1);
    const int64_t channels = weights.sizes().back();
    const Array biases = Array(bias, kFloat32, "bias").require_sizes({channels}, "bias").contiguous();
    const int64_t inputs = expansion == nullptr ? channels : expansion->shape().inputs;
    require(input.image().channels == inputs, "the layer takes ", inputs, " channels, but x has the sizes ",
            x.array.sizes(), ".");
    require(expansion == nullptr || expansion->shape().outputs == channels,
            "the expansion must give the weight's ", channels, " channels.");
    auto axes = window_axes(input.image(), {weights.sizes().begin(), weights.sizes().end() - 1}, stride,
                            padding, dilation);
    for (WindowAxis& axis : axes) {
      require(std::max(axis.stride, axis.dilated_size()) <= kMaxWindowSetting,
              "a window spans and steps over at most ", kMaxWindowSetting, " positions.");
      axis.output = window_count(axis, false);
    }
    const Sizes sizes = input.sizes_for(channels, outputs_of(axes));
    const MaybeQuantized y = output_spec.make(sizes, input.strides_for(sizes));
    require(!with_mean || y.output().is_float, "only a float result has a mean.");
    const Sizes mean_sizes = input.sizes_for(channels, kOnePixel);
    std::optional<Array> means;
    if (with_mean) {
      means = Array::empty(mean_sizes, kFloat32, input.strides_for(mean_sizes));
    }
    convolve(FloatDepthwiseLayer{{input.image().data, x.input().is_float, x.qparams},
                                 input.image().batch,
                                 axes[1],
                                 axes[2],
                                 channels,
                                 weights.data<float>(),
                                 biases.data<float>(),
                                 activation,
                                 y.output(),
                                 means ? means->data<float>() : nullptr,
                                 expansion,
                                 expansion_activation});
    return {y.array.tensor(), means ? std::optional(means->tensor()) : std::nullopt};
  }
};

Results float_depthwise(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& weight,
                        const Tensor& bias, const Sizes& stride, const Sizes& padding, const Sizes& dilation,
                        StringHandle name, double alpha, double beta, std::optional<double> scale,
                        int64_t zero_point, bool with_mean) {
  const Activation activation = activation_of(name, alpha, beta);
  const Depthwise depthwise{weight,   bias, stride, padding, dilation, activation, {scale, zero_point},
                            with_mean};
  return depthwise.run(values_of(x, x_scale, x_zero_point, "x"), nullptr, {});
}

Results expand_depthwise(const Tensor& x, double x_scale, int64_t x_zero_point, const Tensor& packed,
                         StringHandle first_name, double first_alpha, double first_beta, const Tensor& weight,
                         const Tensor& bias, const Sizes& stride, const Sizes& padding, const Sizes& dilation,
                         StringHandle name, double alpha, double beta, std::optional<double> scale,
                         int64_t zero_point, bool with_mean) {
  const std::string text = take_string(name);
  const Activation first = activation_of(first_name, first_alpha, first_beta);
  const Activation activation = activation_of(text, alpha, beta);
  const Depthwise depthwise{weight,   bias, stride, padding, dilation, activation, {scale, zero_point},
                            with_mean};
  const PackedArgument expansion(packed);
  const WeightShape& shape = expansion.weights.shape();
  require(shape.window_axes > 0 && shape.taps() == 1 && shape.groups == 1 && shape.inputs % kKR == 0,
          "an expansion is a 1x1 convolution without groups, whose inputs are a multiple of ", kKR, ".");
  return depthwise.run({Array(x, kUInt8, "x"), qparams_of(x_scale, x_zero_point)}, &expansion.weights, first);
}

#define JITQUANT_DEPTHWISE_SCHEMA                                                                        \
  "Tensor weight, Tensor bias, int[] stride, int[] padding, int[] dilation, " JITQUANT_ACTIVATION_SCHEMA \
  ", " JITQUANT_OUTPUT_SCHEMA ", bool with_mean) -> (Tensor, Tensor?)"

const ExportedOp kOps[] = {
    {"float_depthwise(" JITQUANT_OPERAND_SCHEMA("x") ", " JITQUANT_DEPTHWISE_SCHEMA,
     overloads<TORCH_BOX(&float_depthwise)>()},
    {"expand_depthwise(" JITQUANT_OPERAND_SCHEMA(
         "x") ", Tensor packed, str first_activation, float first_alpha, "
              "float first_beta, " JITQUANT_DEPTHWISE_SCHEMA,
     overloads<TORCH_BOX(&expand_depthwise), 3>()},
};

}  // namespace

}  // namespace turbo
