// The ops that need statistics of a whole image of floats: its global average, and its group norm.
#include "layers/statistics.h"

#include "ops/elementwise.h"
#include "ops/exported.h"
#include "ops/images.h"

namespace turbo {

namespace {

Tensor global_average(const Tensor& x, int64_t axes) {
  const ImageArray input({Array(x, kFloat32, "x"), {}}, axes);
  const ImageView& image = input.image();
  const Sizes sizes = input.sizes_for(image.channels, kOnePixel);
  const Array means = Array::empty(sizes, kFloat32, input.strides_for(sizes));
  write_channel_means(
      {reinterpret_cast<const float*>(image.data), image.batch, image.image_pixels(), image.channels},
      means.data<float>());
  return means.tensor();
}

Tensor group_norm(const Tensor& x, std::optional<int64_t> groups, const std::optional<Tensor>& weight,
                  const std::optional<Tensor>& bias, double eps, StringHandle name, double alpha, double beta,
                  std::optional<double> scale, int64_t zero_point) {
  const Activation activation = activation_of(name, alpha, beta);
  const Array given(x, kFloat32, "x");
  const Sizes& sizes = given.sizes();
  require(given.rank() >= 2, "x must have a batch and channels, but has the sizes ", sizes, ".");
  const int64_t channels = sizes[1];
  require(!groups || (*groups > 0 && channels % *groups == 0), channels, " channels do not divide into ",
          groups.value_or(0), " groups.");
  const auto per_channel = [&](const std::optional<Tensor>& tensor, const char* what) {
    return tensor ? std::optional(Array(*tensor, kFloat32, what).require_sizes({channels}, what).contiguous())
                  : std::nullopt;
  };
  const std::optional<Array> weights = per_channel(weight, "weight");
  const std::optional<Array> biases = per_channel(bias, "bias");
  const Sizes strides = channels_last_strides(sizes, 1);
  const MaybeQuantized floats{given.with_strides(strides), {}};
  Sizes affine_sizes(sizes.size(), 1);
  std::copy_n(sizes.begin(), 2, affine_sizes.begin());
  const MaybeQuantized gains{Array::empty(affine_sizes, kFloat32), {}};
  const MaybeQuantized addends{Array::empty(affine_sizes, kFloat32), {}};
  if (given.count() > 0) {
    const GroupNorm norm{groups.value_or(channels), weights ? weights->data<float>() : nullptr,
                         biases ? biases->data<float>() : nullptr, eps};
    norm.write_affine({floats.array.data<float>(), sizes[0], given.count() / sizes[0] / channels, channels},
                      gains.array.data<float>(), addends.array.data<float>());
  }
  return elementwise_op(floats, &gains, &addends, activation, {scale, zero_point})
      .array.with_strides(strides)
      .tensor();
}

const ExportedOp kOps[] = {
    {"global_average(Tensor x, int axes) -> Tensor", overloads<TORCH_BOX(&global_average)>()},
    // Without `groups`, each channel is a group, as in an instance norm.
    {"group_norm(Tensor x, int? groups, Tensor? weight, Tensor? bias, float eps, " JITQUANT_ACTIVATION_SCHEMA
     ", " JITQUANT_OUTPUT_SCHEMA ") -> Tensor",
     overloads<TORCH_BOX(&group_norm)>()},
};

}  // namespace

}  // namespace turbo
