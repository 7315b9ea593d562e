#include "layers/means.h"

#include "layers/instruction_sets.h"

namespace turbo {

ChannelSums::Share::~Share() {
  if (whole_ != nullptr) {
    const std::scoped_lock lock(whole_->mutex_);
    std::transform(sums_.begin(), sums_.end(), whole_->sums_.begin(), whole_->sums_.begin(), std::plus<>());
  }
}

void ChannelSums::Share::add(const int64_t* offsets, int64_t count, Range channels) {
  if (whole_ == nullptr) {
    return;
  }
  const Image& x = whole_->image_;
  const int64_t image_size = x.height * x.width * x.channels;
  for (const int64_t* end = offsets + count; offsets != end;) {
    const int64_t image = *offsets / image_size;
    const int64_t* next = std::find_if(offsets, end, [=](int64_t offset) {
      return offset < image * image_size || offset >= (image + 1) * image_size;
    });
    kernels().add_up({x.levels + channels.begin, offsets, next - offsets, channels.size()},
                     &sums_[image * x.channels + channels.begin]);
    offsets = next;
  }
}

void ChannelSums::write_means(float* means) const {
  const int64_t pixels = image_.height * image_.width;
  std::transform(sums_.begin(), sums_.end(), means,
                 [=, grid = image_.grid](int64_t sum) { return mean_of(sum, pixels, pixels, grid); });
}

}  // namespace turbo
