#include "ops/images.h"

namespace turbo {

namespace {

// This limit is far above any real use, and low enough that no product of a size and a setting overflows.
constexpr int64_t kMaxSetting = int64_t{1} << 28;

// Returns the last `axes` entries, after as many times `absent` as are needed.
PerAxis last_axes(const Sizes& entries, int64_t axes, int64_t absent) {
  PerAxis found = {absent, absent, absent};
  std::copy(entries.end() - axes, entries.end(), found.end() - axes);
  return found;
}

}  // namespace

ImageArray::ImageArray(const Tensor& x, double scale, int64_t zero_point, int64_t axes)
    : ImageArray({Array(x, kUInt8, "x"), qparams_of(scale, zero_point)}, axes) {}

ImageArray::ImageArray(const MaybeQuantized& values, int64_t axes) : axes_(axes), array_(values.array) {
  const Sizes& sizes = values.array.sizes();
  const int64_t rank = values.array.rank();
  require(axes >= 1 && axes <= 3, "images have 1 to 3 spatial axes, not ", axes, ".");
  require(rank == axes + 1 || rank == axes + 2, "x must have ", axes + 1, " or ", axes + 2,
          " axes, but has the sizes ", sizes, ".");
  array_ = values.array.with_strides(strides_for(sizes));
  const int64_t batch = rank == axes + 2 ? sizes[0] : 1;
  const auto [depth, height, width] = last_axes(sizes, axes, 1);
  require(batch == 0 || std::min({depth, height, width}) > 0, "x has no pixels: its sizes are ", sizes, ".");
  require(std::max({depth, height, width}) <= kMaxSetting, "a side has at most ", kMaxSetting, " pixels.");
  image_ = {array_.data<uint8_t>(), values.qparams, batch, height, width, sizes[rank - axes - 1], depth};
}

Sizes ImageArray::sizes_for(int64_t channels, const PerAxis& lengths) const {
  Sizes sizes = array_.sizes();
  std::copy(lengths.end() - axes_, lengths.end(), sizes.end() - axes_);
  sizes[array_.rank() - axes_ - 1] = channels;
  return sizes;
}

Sizes ImageArray::strides_for(const Sizes& sizes) const {
  return channels_last_strides(sizes, static_cast<int64_t>(sizes.size()) - axes_ - 1);
}

Sizes channels_last_strides(const Sizes& sizes, int64_t channel_axis) {
  Sizes in_memory = sizes;
  std::rotate(in_memory.begin() + channel_axis, in_memory.begin() + channel_axis + 1, in_memory.end());
  Sizes strides = contiguous_strides(in_memory);
  std::rotate(strides.begin() + channel_axis, strides.end() - 1, strides.end());
  return strides;
}

PerAxis per_axis(const Sizes& setting, int64_t axes, int64_t minimum, const char* name) {
  const auto is_valid = [=](int64_t entry) { return entry >= minimum && entry <= kMaxSetting; };
  require(
      static_cast<int64_t>(setting.size()) == axes && std::all_of(setting.begin(), setting.end(), is_valid),
      name, " must have ", axes, " entries from ", minimum, " to ", kMaxSetting, ", but is ", setting, ".");
  return last_axes(setting, axes, minimum);
}

WindowAxes window_axes(const ImageView& x, const Sizes& taps, const Sizes& stride, const Sizes& padding,
                       const Sizes& dilation) {
  const auto count = static_cast<int64_t>(taps.size());
  const PerAxis lengths = {x.depth, x.height, x.width};
  const auto sizes = per_axis(taps, count, 1, "the window");
  const auto strides = per_axis(stride, count, 1, "stride");
  const auto paddings = per_axis(padding, count, 0, "padding");
  const auto dilations = per_axis(dilation, count, 1, "dilation");
  WindowAxes axes;
  for (size_t index = 0; index < axes.size(); ++index) {
    axes[index] = {lengths[index], 0, sizes[index], strides[index], paddings[index], dilations[index]};
  }
  return axes;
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
