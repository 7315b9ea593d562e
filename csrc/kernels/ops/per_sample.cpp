// The convolution that quantizes each sample with its own range.
#include <cmath>

#include "layers/statistics.h"
#include "ops/convolution.h"
#include "ops/exported.h"

namespace turbo {

namespace {

Tensor sample_of(const Tensor& batch, int64_t index) {
  return call_op("aten::narrow", "", batch, int64_t{0}, index, int64_t{1});
}

Tensor per_sample_convolution(const Tensor& x, const Tensor& packed, const Sizes& stride,
                              const Sizes& padding, const Sizes& dilation, double intervals,
                              double least_scale, StringHandle name, double alpha, double beta,
                              std::optional<double> scale, int64_t zero_point,
                              const std::optional<Tensor>& residual, bool residual_last) {
  const Activation activation = activation_of(name, alpha, beta);
  const PackedArgument weights(packed);
  const auto convolve = [&](const Tensor& sample, const std::optional<Tensor>& addend) {
    const Array given(sample, kFloat32, "x");
    const MaybeQuantized floats{given.with_strides(dense_strides(given.sizes(), given.strides())), {}};
    const Extremes extremes = extremes_of(floats.array.data<float>(), floats.array.count());
    const double low = extremes.low;
    const double high = extremes.high;
    const bool is_finite = std::isfinite(high - low);
    require(is_finite || !scale, "the input of a quantized layer holds NaN or infinity.");
    const double x_scale = is_finite ? std::max((high - low) / intervals, least_scale) : 1;
    const auto x_zero_point = static_cast<int64_t>(is_finite ? std::ceil(-low / x_scale) : 0);
    Array y = convolution_op(elementwise_op(floats, nullptr, nullptr, {}, {x_scale, x_zero_point}), weights,
                             stride, padding, dilation,
                             {activation, {scale, zero_point}, residual_of(addend, 0, 0), residual_last});
    if (!is_finite) {
      std::fill_n(y.data<float>(), y.count(), NAN);
    }
    return y;
  };
  require(intervals >= 1 && intervals <= UINT8_MAX, "a range has 1 to 255 intervals, not ", intervals, ".");
  require(least_scale > 0, "the least scale must be positive, not ", least_scale, ".");
  const int64_t batch = x.dim() == static_cast<int64_t>(stride.size()) + 2 ? x.size(0) : 1;
  if (batch <= 1) {
    return convolve(x, residual).tensor();
  }
  require(!residual || (residual->dim() == x.dim() && residual->size(0) == batch),
          "the residual must have the batch axis of x.");
  std::optional<Array> y;
  for (int64_t index = 0; index < batch; ++index) {
    const Array part =
        convolve(sample_of(x, index), residual ? std::optional(sample_of(*residual, index)) : std::nullopt);
    if (!y) {
      Sizes sizes = part.sizes();
      Sizes strides = part.strides();
      sizes[0] = batch;
      strides[0] = part.count();
      y = Array::empty(sizes, part.dtype(), strides);
    }
    copy_elements(part.sizes(), static_cast<int64_t>(part.tensor().element_size()), part.data(),
                  part.strides(), y->narrowed(0, index, 1).data(), y->strides());
  }
  return y->tensor();
}

const ExportedOp kOp(
    "per_sample_convolution(Tensor x, Tensor packed, int[] stride, int[] padding, int[] dilation, "
    "float intervals, float least_scale, " JITQUANT_ACTIVATION_SCHEMA ", " JITQUANT_OUTPUT_SCHEMA
    ", Tensor? residual, bool residual_last) -> Tensor",
    overloads<TORCH_BOX(&per_sample_convolution), 1>());

}  // namespace

}  // namespace turbo
