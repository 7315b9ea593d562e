// The ops that pool and resize.
#include "layers/pool_resize.h"

#include "ops/exported.h"
#include "ops/images.h"

namespace turbo {

namespace {

template <class Compute>
Tensor pool_or_resize(const ImageArray& x, InputWindows vertical, InputWindows horizontal,
                      const OutputSpec& output_spec, const Compute& compute) {
  const Sizes sizes = x.sizes_for(x.image().channels, static_cast<int64_t>(vertical.size()),
                                  static_cast<int64_t>(horizontal.size()));
  const MaybeQuantized y = output_spec.make(sizes, x.strides_for(sizes));
  compute({x.image(), std::move(vertical), std::move(horizontal), y.output()});
  return y.array.tensor();
}

InputWindows checked_pooling_windows(WindowAxis axis, bool ceil_mode, bool count_include_pad) {
  require(2 * axis.padding <= axis.dilated_size(), "a pool's padding is at most half its window.");
  axis.output = window_count(axis, ceil_mode);
  return pooling_windows(axis, count_include_pad);
}

int64_t axes_of(const Sizes& setting) { return static_cast<int64_t>(setting.size()); }

Tensor max_pool(const Tensor& x, const Sizes& size, const Sizes& stride, const Sizes& padding,
                const Sizes& dilation, bool ceil_mode) {
  const ImageArray input(x, 1, 0, axes_of(size));
  const auto [vertical, horizontal] = input.windows(size, stride, padding, dilation);
  return pool_or_resize(input, checked_pooling_windows(vertical, ceil_mode, false),
                        checked_pooling_windows(horizontal, ceil_mode, false), OutputSpec(QParams{}),
                        run_max_pool);
}

Tensor avg_pool(const Tensor& x, double x_scale, int64_t x_zero_point, const Sizes& size, const Sizes& stride,
                const Sizes& padding, bool ceil_mode, bool count_include_pad, std::optional<int64_t> divisor,
                std::optional<double> scale, int64_t zero_point) {
  require(divisor != 0, "a pool's divisor cannot be 0.");
  const ImageArray input(x, x_scale, x_zero_point, axes_of(size));
  const auto [vertical, horizontal] = input.windows(size, stride, padding, Sizes(size.size(), 1));
  return pool_or_resize(input, checked_pooling_windows(vertical, ceil_mode, count_include_pad),
                        checked_pooling_windows(horizontal, ceil_mode, count_include_pad),
                        {scale, zero_point},
                        [=](const PoolResizeLayer& layer) { run_avg_pool(layer, divisor); });
}

Tensor adaptive_avg_pool(const Tensor& x, double x_scale, int64_t x_zero_point, const Sizes& size,
                         std::optional<double> scale, int64_t zero_point) {
  const ImageArray input(x, x_scale, x_zero_point, axes_of(size));
  const auto [height, width] = input.per_axis(size, 0, "size");
  return pool_or_resize(input, adaptive_windows(input.image().height, size.size() == 2 ? height : 1),
                        adaptive_windows(input.image().width, width), {scale, zero_point},
                        [](const PoolResizeLayer& layer) { run_avg_pool(layer, std::nullopt); });
}

Sizes scaled_sizes(const Array& x, const std::vector<double>& factors) {
  require(static_cast<int64_t>(factors.size()) == x.rank() - 2,
          "resize needs a factor for each spatial axis.");
  Sizes sizes;
  for (const double factor : factors) {
    const double size = factor * static_cast<double>(x.sizes()[2 + sizes.size()]);
    require(size >= 0 && size <= INT32_MAX, "an image cannot be resized by ", factor, ".");
    sizes.push_back(static_cast<int64_t>(size));
  }
  return sizes;
}

Tensor resize_image(const Tensor& x, double x_scale, int64_t x_zero_point, const std::optional<Sizes>& size,
                    const std::optional<std::vector<double>>& factors, StringHandle mode_name,
                    bool align_corners, std::optional<double> scale, int64_t zero_point) {
  const std::string mode = take_string(mode_name);
  require(mode == "nearest" || mode == "linear", "a resize is nearest or linear, not \"", mode, "\".");
  require(size.has_value() != factors.has_value(), "resize needs either a size or factors.");
  const MaybeQuantized quantized{Array(x, kUInt8, "x"), qparams_of(x_scale, x_zero_point)};
  const ImageArray input(quantized, quantized.array.rank() - 2);
  const ImageView& image = input.image();
  require(image.height > 0 && image.width > 0, "x has no pixels.");
  const auto [height, width] =
      input.per_axis(size ? *size : scaled_sizes(quantized.array, *factors), 1, "size");
  const auto windows_for = [&](int64_t from, int64_t to, std::optional<double> factor) {
    return mode == "nearest" ? nearest_windows(from, to, factor)
                             : linear_windows(from, to, factor, align_corners);
  };
  const auto vertical_factor =
      factors && factors->size() == 2 ? std::optional(factors->front()) : std::nullopt;
  const auto horizontal_factor = factors ? std::optional(factors->back()) : std::nullopt;
  return pool_or_resize(input, windows_for(image.height, height, vertical_factor),
                        windows_for(image.width, width, horizontal_factor), {scale, zero_point}, run_resize);
}

const ExportedOp kOps[] = {
    {"max_pool(Tensor x, int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode) -> Tensor",
     overloads<TORCH_BOX(&max_pool)>()},
    {"avg_pool(" JITQUANT_OPERAND_SCHEMA("x") ", int[] size, int[] stride, int[] padding, bool ceil_mode, "
                                              "bool count_include_pad, int? divisor, " JITQUANT_OUTPUT_SCHEMA
                                              ") -> Tensor",
     overloads<TORCH_BOX(&avg_pool)>()},
    {"adaptive_avg_pool(" JITQUANT_OPERAND_SCHEMA("x") ", int[] size, " JITQUANT_OUTPUT_SCHEMA ") -> Tensor",
     overloads<TORCH_BOX(&adaptive_avg_pool)>()},
    {"resize(" JITQUANT_OPERAND_SCHEMA(
         "x") ", int[]? size, float[]? factors, str mode, bool align_corners, " JITQUANT_OUTPUT_SCHEMA
              ") -> Tensor",
     overloads<TORCH_BOX(&resize_image)>()},
};

}  // namespace

}  // namespace turbo
