#include "layers/statistics.h"

#include <cmath>
#include <mutex>

#include "layers/isa.h"
#include "layers/threads.h"

namespace turbo {

namespace {

// This many pixels are summed in floats, and those sums in doubles.
constexpr int64_t kBlockPixels = 128;

struct Moments {
  double sum = 0;
  double squares = 0;
};

// Returns the [batch, channels] moments about `shifts`, in which one image's follow the last's after
// `shift_stride` floats.
std::vector<Moments> moments_about(const FloatImages& x, const float* shifts, int64_t shift_stride) {
  const int64_t blocks = divide_up(x.pixels, kBlockPixels);
  const Scratch<float> partial(2 * x.batch * blocks * x.channels);
  parallel_run(x.batch * x.pixels * x.channels / 4, [&](Shard shard) {
    const Range own = shard.range_of(x.batch * blocks);
    for (int64_t block = own.begin; block < own.end; ++block) {
      const int64_t image = block / blocks;
      const int64_t first = block % blocks * kBlockPixels;
      float* sums = &partial[2 * block * x.channels];
      kernels().sum_moments({x.data + (image * x.pixels + first) * x.channels,
                             std::min(kBlockPixels, x.pixels - first), x.channels,
                             shifts + image * shift_stride, sums, sums + x.channels});
    }
  });
  std::vector<Moments> totals(x.batch * x.channels);
  for (int64_t block = 0; block < x.batch * blocks; ++block) {
    const float* sums = &partial[2 * block * x.channels];
    Moments* own = totals.data() + block / blocks * x.channels;
    for (int64_t channel = 0; channel < x.channels; ++channel) {
      own[channel].sum += sums[channel];
      own[channel].squares += sums[x.channels + channel];
    }
  }
  return totals;
}

}  // namespace

Extremes extremes_of(const float* x, int64_t count) {
  Extremes total{0, 0};
  std::mutex mutex;
  parallel_run(count / 8, [&](Shard shard) {
    const Range own = shard.range_of(count);
    const Extremes found = kernels().find_extremes(x + own.begin, own.size());
    const std::scoped_lock lock(mutex);
    total.low = found.low < total.low || std::isnan(found.low) ? found.low : total.low;
    total.high = found.high > total.high || std::isnan(found.high) ? found.high : total.high;
  });
  return total;
}

void write_channel_means(const FloatImages& x, float* means) {
  const std::vector<float> zeros(x.channels);
  for (const Moments& moments : moments_about(x, zeros.data(), 0)) {
    *means++ = static_cast<float>(moments.sum / static_cast<double>(x.pixels));
  }
}

void GroupNorm::write_affine(const FloatImages& x, float* gains, float* biases) const {
  // Moments about one of the values keep their precision even if the mean is far larger than the spread. The
  // middle pixel is likelier than a corner to be a usual one.
  const float* shifts = x.data + x.pixels / 2 * x.channels;
  const int64_t image_size = x.pixels * x.channels;
  const std::vector<Moments> moments = moments_about(x, shifts, image_size);
  const int64_t size = x.channels / groups;
  const auto pixels = static_cast<double>(x.pixels);
  const double count = pixels * static_cast<double>(size);
  for (int64_t first = 0; first < x.batch * x.channels; first += size) {
    const Moments* own = &moments[first];
    const float* own_shifts = shifts + first / x.channels * image_size + first % x.channels;
    double mean = 0;
    for (int64_t index = 0; index < size; ++index) {
      mean += (own[index].sum + pixels * own_shifts[index]) / count;
    }
    double variance = 0;
    for (int64_t index = 0; index < size; ++index) {
      const double distance = own_shifts[index] - mean;
      variance += (own[index].squares + distance * (2 * own[index].sum + pixels * distance)) / count;
    }
    const double inverse = 1 / std::sqrt(std::max(variance, 0.) + eps);
    for (int64_t index = first; index < first + size; ++index) {
      const int64_t channel = index % x.channels;
      gains[index] = static_cast<float>(weight == nullptr ? inverse : inverse * weight[channel]);
      biases[index] = static_cast<float>((bias == nullptr ? 0 : bias[channel]) - mean * gains[index]);
    }
  }
}

}  // namespace turbo
