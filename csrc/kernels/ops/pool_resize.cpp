// The ops that pool and resize.
#include "layers/pool_resize.h"

#include "ops/exported.h"
#include "ops/images.h"

namespace turbo {

namespace {

// `windows_along(axis)` gives the windows along the depth, the height or the width.
template <class WindowsAlong, class Compute>
Tensor pool_or_resize(const ImageArray& x, const WindowsAlong& windows_along, const OutputSpec& output_spec,
                      const Compute& compute) {
  PoolResizeLayer layer{x.image(), windows_along(1), windows_along(2), {}, windows_along(0)};
  const auto length = [](const InputWindows& windows) { return static_cast<int64_t>(windows.size()); };
  const Sizes sizes = x.sizes_for(x.image().channels,
                                  {length(layer.depth), length(layer.vertical), length(layer.horizontal)});
  const MaybeQuantized y = output_spec.make(sizes, x.strides_for(sizes));
  layer.y = y.output();
  compute(layer);
  return y.array.tensor();
}

auto checked_pooling_windows(const WindowAxes& axes, bool ceil_mode, bool count_include_pad) {
  return [=](int index) {
    WindowAxis axis = axes[index];
    require(2 * axis.padding <= axis.dilated_size(), "a pool's padding is at most half its window.");
    axis.output = window_count(axis, ceil_mode);
    return pooling_windows(axis, count_include_pad);
  };
}

int64_t axes_of(const Sizes& setting) { return static_cast<int64_t>(setting.size()); }

template <bool kIsFloat>
Tensor max_pool(const Tensor& x, const Sizes& size, const Sizes& stride, const Sizes& padding,
                const Sizes& dilation, bool ceil_mode) {
  const ImageArray input({Array(x, kIsFloat ? kFloat32 : kUInt8, "x"), {}}, axes_of(size));
  const WindowAxes axes = window_axes(input.image(), size, stride, padding, dilation);
  return pool_or_resize(input, checked_pooling_windows(axes, ceil_mode, false),
                        kIsFloat ? OutputSpec() : OutputSpec(QParams{}), run_max_pool);
}

Tensor avg_pool(const Tensor& x, double x_scale, int64_t x_zero_point, const Sizes& size, const Sizes& stride,
                const Sizes& padding, bool ceil_mode, bool count_include_pad, std::optional<int64_t> divisor,
                std::optional<double> scale, int64_t zero_point) {
  require(divisor != 0, "a pool's divisor cannot be 0.");
  const ImageArray input(x, x_scale, x_zero_point, axes_of(size));
  const WindowAxes axes = window_axes(input.image(), size, stride, padding, Sizes(size.size(), 1));
  return pool_or_resize(input, checked_pooling_windows(axes, ceil_mode, count_include_pad),
                        {scale, zero_point},
                        [=](const PoolResizeLayer& layer) { run_avg_pool(layer, divisor); });
}

Tensor adaptive_avg_pool(const Tensor& x, double x_scale, int64_t x_zero_point, const Sizes& size,
                         std::optional<double> scale, int64_t zero_point) {
  const ImageArray input(x, x_scale, x_zero_point, axes_of(size));
  const PerAxis outputs = per_axis(size, axes_of(size), 0, "size");
  const auto windows_along = [&](int axis) {
    return adaptive_windows(input.lengths()[axis], axis + axes_of(size) < 3 ? 1 : outputs[axis]);
  };
  return pool_or_resize(input, windows_along, {scale, zero_point},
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
  require(input.image().image_pixels() > 0, "x has no pixels.");
  const PerAxis outputs =
      per_axis(size ? *size : scaled_sizes(quantized.array, *factors), quantized.array.rank() - 2, 1, "size");
  const auto windows_along = [&](int axis) {
    const int64_t given = axis + quantized.array.rank() - 5;
    const auto factor = factors && given >= 0 ? std::optional((*factors)[given]) : std::nullopt;
    const int64_t from = input.lengths()[axis];
    return mode == "nearest" ? nearest_windows(from, outputs[axis], factor)
                             : linear_windows(from, outputs[axis], factor, align_corners);
  };
  return pool_or_resize(input, windows_along, {scale, zero_point}, run_resize);
}

#define JITQUANT_MAX_POOL_SCHEMA \
  "Tensor x, int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode) -> Tensor"

const ExportedOp kOps[] = {
    {"max_pool(" JITQUANT_MAX_POOL_SCHEMA, overloads<TORCH_BOX(&max_pool<false>)>()},
    {"float_max_pool(" JITQUANT_MAX_POOL_SCHEMA, overloads<TORCH_BOX(&max_pool<true>)>()},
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
