// Exact sums of each channel of each image, from which a convolution gives a global average pool without a
// second pass.
#pragma once

#include <mutex>
#include <vector>

#include "layers/post_ops.h"
#include "layers/threads.h"

namespace turbo {

class ChannelSums {
 public:
  // The image's data does not have to be written yet.
  explicit ChannelSums(const ImageView& image) : image_(image), sums_(image.batch * image.channels) {}

  // One thread's partial sums, which its destructor adds to the total. It does nothing if the total is null.
  class ThreadSums {
   public:
    explicit ThreadSums(ChannelSums* total)
        : total_(total), sums_(total == nullptr ? 0 : total->sums_.size()) {}
    ThreadSums(const ThreadSums&) = delete;
    ThreadSums& operator=(const ThreadSums&) = delete;
    ~ThreadSums();

    // Adds some channels of the pixels that start at these offsets.
    void add(const int64_t* offsets, int64_t count, Range channels);

   private:
    ChannelSums* total_;
    std::vector<int64_t> sums_;
  };

  // Writes [batch, channels] means, once every pixel has been added.
  void write_means(float* means) const;

 private:
  ImageView image_;
  std::vector<int64_t> sums_;
  std::mutex mutex_;
};

// Dequantizes the sum of `count` quantized values, and divides it by `divisor`.
inline float mean_of(int64_t sum, int64_t count, int64_t divisor, const QParams& qparams) {
  const double multiplier = qparams.scale / static_cast<double>(divisor);
  return static_cast<float>(static_cast<double>(sum - count * qparams.zero_point) * multiplier);
}

}  // namespace turbo
