#include "layers/channel_sums.h"

#include "layers/isa.h"

namespace turbo {

ChannelSums::ThreadSums::~ThreadSums() {
  if (total_ != nullptr) {
    const std::scoped_lock lock(total_->mutex_);
    std::transform(sums_.begin(), sums_.end(), total_->sums_.begin(), total_->sums_.begin(), std::plus<>());
  }
}

void ChannelSums::ThreadSums::add(const int64_t* offsets, int64_t count, Range channels) {
  if (total_ == nullptr) {
    return;
  }
  const ImageView& x = total_->image_;
  const int64_t image_size = x.image_pixels() * x.channels;
  for (const int64_t* end = offsets + count; offsets != end;) {
    const int64_t image = *offsets / image_size;
    const int64_t* next = std::find_if(offsets, end, [=](int64_t offset) {
      return offset < image * image_size || offset >= (image + 1) * image_size;
    });
    kernels().sum_pixels({x.data + channels.begin, offsets, next - offsets, channels.size()},
                         &sums_[image * x.channels + channels.begin]);
    offsets = next;
  }
}

void ChannelSums::write_means(float* means) const {
  const int64_t pixels = image_.image_pixels();
  std::transform(sums_.begin(), sums_.end(), means, [=, qparams = image_.qparams](int64_t sum) {
    return mean_of(sum, pixels, pixels, qparams);
  });
}

}  // namespace turbo
