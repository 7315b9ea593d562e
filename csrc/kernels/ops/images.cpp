#include "ops/images.h"

namespace turbo {

namespace {

// This limit is far above any real use, and low enough that no product of a size and a setting overflows.
constexpr int64_t kMaxSetting = int64_t{1} << 28;

}  // namespace

ImageArray::ImageArray(const Tensor& x, double scale, int64_t zero_point, int64_t axes)
    : ImageArray({Array(x, kUInt8, "x"), qparams_of(scale, zero_point)}, axes) {}

ImageArray::ImageArray(const MaybeQuantized& values, int64_t axes) : axes_(axes), array_(values.array) {
  const Sizes& sizes = values.array.sizes();
  const int64_t rank = values.array.rank();
  require(axes == 1 || axes == 2, "images have 1 or 2 spatial axes, not ", axes, ".");
  require(rank == axes + 1 || rank == axes + 2, "x must have ", axes + 1, " or ", axes + 2,
          " axes, but has the sizes ", sizes, ".");
  array_ = values.array.with_strides(strides_for(sizes));
  const int64_t batch = rank == axes + 2 ? sizes[0] : 1;
  const int64_t height = axes == 2 ? sizes[rank - 2] : 1;
  const int64_t width = sizes[rank - 1];
  require(batch == 0 || (height > 0 && width > 0), "x has no pixels: its sizes are ", sizes, ".");
  require(height <= kMaxSetting && width <= kMaxSetting, "a side has at most ", kMaxSetting, " pixels.");
  image_ = {array_.data<uint8_t>(), values.qparams, batch, height, width, sizes[rank - axes - 1]};
}

Sizes ImageArray::sizes_for(int64_t channels, int64_t height, int64_t width) const {
  Sizes sizes = array_.sizes();
  const int64_t rank = array_.rank();
  sizes[rank - 2] = height;
  sizes[rank - 1] = width;
  sizes[rank - axes_ - 1] = channels;
  return sizes;
}

Sizes ImageArray::strides_for(const Sizes& sizes) const {
  const auto channel_axis = static_cast<int64_t>(sizes.size()) - axes_ - 1;
  Sizes in_memory = sizes;
  std::rotate(in_memory.begin() + channel_axis, in_memory.begin() + channel_axis + 1, in_memory.end());
  Sizes strides = contiguous_strides(in_memory);
  std::rotate(strides.begin() + channel_axis, strides.end() - 1, strides.end());
  return strides;
}

std::array<int64_t, 2> ImageArray::per_axis(const Sizes& setting, int64_t minimum, const char* name) const {
  const auto is_valid = [=](int64_t entry) { return entry >= minimum && entry <= kMaxSetting; };
  require(
      static_cast<int64_t>(setting.size()) == axes_ && std::all_of(setting.begin(), setting.end(), is_valid),
      name, " must have ", axes_, " entries from ", minimum, " to ", kMaxSetting, ", but is ", setting, ".");
  return {axes_ == 2 ? setting[0] : minimum, setting.back()};
}

std::array<WindowAxis, 2> ImageArray::windows(const Sizes& taps, const Sizes& stride, const Sizes& padding,
                                              const Sizes& dilation) const {
  const auto sizes = per_axis(taps, 1, "the window");
  const auto strides = per_axis(stride, 1, "stride");
  const auto paddings = per_axis(padding, 0, "padding");
  const auto dilations = per_axis(dilation, 1, "dilation");
  return {WindowAxis{image_.height, 0, sizes[0], strides[0], paddings[0], dilations[0]},
          WindowAxis{image_.width, 0, sizes[1], strides[1], paddings[1], dilations[1]}};
}

int64_t window_count(const WindowAxis& axis, bool ceil_mode) {
  const int64_t room =
      axis.input + 2 * axis.padding - axis.dilated_size() + (ceil_mode ? axis.stride - 1 : 0);
  require(room >= 0, "an input of size ", axis.input, " with padding ", axis.padding,
          " is too small for a window that spans ", axis.dilated_size(), ".");
  const int64_t last = room / axis.stride;
  const bool starts_past_input = ceil_mode && last * axis.stride >= axis.input + axis.padding;
  return starts_past_input ? last : last + 1;
}

}  // namespace turbo
