// The mean of each channel of each image, added up exactly from whichever threads see its pixels.
#pragma once

#include <mutex>
#include <vector>

#include "layers/tail.h"
#include "layers/threads.h"

namespace turbo {

class ChannelSums {
 public:
  // The image need not be written yet.
  explicit ChannelSums(const Image& image) : image_(image), sums_(image.batch * image.channels) {}

  // One thread's sums, which join the whole when it ends. With no whole it does nothing.
  class Share {
   public:
    explicit Share(ChannelSums* whole) : whole_(whole), sums_(whole == nullptr ? 0 : whole->sums_.size()) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share();

    // Adds some channels of the pixels that start at these offsets.
    void add(const int64_t* offsets, int64_t count, Range channels);

   private:
    ChannelSums* whole_;
    std::vector<int64_t> sums_;
  };

  // Writes [batch, channels] means, once every pixel has been added.
  void write_means(float* means) const;

 private:
  Image image_;
  std::vector<int64_t> sums_;
  std::mutex mutex_;
};

// The mean of levels that add up to `sum`, if `divisor` is their count.
inline float mean_of(int64_t sum, int64_t count, int64_t divisor, const Grid& grid) {
  const double gain = grid.scale / static_cast<double>(divisor);
  return static_cast<float>(static_cast<double>(sum - count * grid.zero_point) * gain);
}

}  // namespace turbo
