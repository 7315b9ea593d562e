// The layers that have no weights.
#include <algorithm>
#include <numeric>

#include "layers/pointwise.h"
#include "layers/resampling.h"
#include "layers/shuffle.h"
#include "tests/trial.h"

namespace turbo::tests {

namespace {

// Where the elements of a tensor lie, with its axes in any order.
struct Placement {
  Sizes strides;
  int64_t extent = 1;

  // One that `is_loose` may have gaps, and may broadcast.
  Placement(Trial& trial, const Sizes& sizes, bool is_loose) : strides(sizes.size()) {
    const auto rank = static_cast<int64_t>(sizes.size());
    const int64_t rotation = trial.one_in(2) ? 0 : trial.between(0, rank);
    for (int64_t index = rank - 1; index >= 0; --index) {
      const int64_t axis = (index + rotation) % rank;
      strides[axis] = extent * (is_loose ? trial.pick({0, 1, 1, 1, 1, 2}) : 1);
      extent += (sizes[axis] - 1) * strides[axis];
    }
  }

  int64_t of(int64_t index, const Sizes& sizes) const {
    int64_t offset = 0;
    for (size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis]) {
      offset += index % sizes[axis] * strides[axis];
    }
    return offset;
  }
};

Sizes draw_sizes(Trial& trial) {
  Sizes sizes(trial.between(0, 4));
  std::generate(sizes.begin(), sizes.end(), [&] { return trial.between(1, 4); });
  if (!sizes.empty()) {
    sizes.back() = trial.one_in(12) ? 1100 : trial.channels();
  }
  return sizes;
}

void combinations(Trial& trial) {
  const Sizes sizes = draw_sizes(trial);
  const Placement places[] = {
      {trial, sizes, true}, {trial, sizes, true}, {trial, sizes, true}, {trial, sizes, false}};
  const auto draw = [&](const Placement& place) { return trial.buffer(place.extent, trial.one_in(3)); };
  const Buffer operands[] = {draw(places[0]), draw(places[1]), draw(places[2])};
  Buffer y = draw(places[3]);
  const bool multiplies = trial.one_in(2);
  const bool adds = trial.one_in(2);
  const Activation activation = trial.activation();
  const auto strided = [&](int index, bool is_used) {
    return is_used ? Strided{operands[index].input(), places[index].strides} : Strided{};
  };
  compute_pointwise({sizes, strided(0, true), strided(1, multiplies), strided(2, adds), activation,
                     y.output(), places[3].strides});

  Reals expected(places[3].extent);
  for (int64_t index = 0; index < places[3].extent; ++index) {
    const auto real = [&](int operand) { return operands[operand].real(places[operand].of(index, sizes)); };
    const double value = real(0) * (multiplies ? real(1) : 1) + (adds ? real(2) : 0);
    expected[places[3].of(index, sizes)] = activated(value, activation);
  }
  expect_close(y, expected);
}

void copies(Trial& trial) {
  const Sizes sizes = draw_sizes(trial);
  const Placement from(trial, sizes, true);
  const Placement to(trial, sizes, false);
  const int64_t width = trial.pick({1, 2, 4, 8});
  const std::vector<uint8_t> source = trial.bytes(from.extent * width);
  std::vector<uint8_t> target(to.extent * width);
  copy_elements(sizes, width, source.data(), from.strides, target.data(), to.strides);
  for (int64_t index = 0; index < to.extent; ++index) {
    const uint8_t* element = &source[from.of(index, sizes) * width];
    expect(std::equal(element, element + width, &target[to.of(index, sizes) * width]), "a copy");
  }
}

void planes_to_pixels(Trial& trial) {
  const int64_t planes = trial.between(1, 5);
  const int64_t pixels = 256 * trial.between(1, 3) + trial.between(-1, 6);
  const std::vector<uint8_t> source = trial.bytes(planes * pixels);
  std::vector<uint8_t> target(source.size());
  copy_elements({planes, pixels}, 1, source.data(), {pixels, 1}, target.data(), {1, planes});
  for (int64_t index = 0; index < planes * pixels; ++index) {
    expect(target[index] == source[index % planes * pixels + index / planes], "a channel of a pixel");
  }
}

void shuffles(Trial& trial) {
  const int64_t pixels = trial.between(0, 9);
  const int64_t groups = trial.pick({1, 2, 2, 3});
  const int64_t channels = trial.channels();
  const int64_t width = groups * channels;
  const std::vector<uint8_t> x = trial.bytes(pixels * width);
  std::vector<uint8_t> y(x.size());
  shuffle_channels(x.data(), pixels, groups, channels, y.data());
  for (int64_t index = 0; index < pixels * width; ++index) {
    const int64_t place = index % width;
    expect(y[index] == x[index - place + place % groups * channels + place / groups], "the dealt level");
  }
}

void lookups(Trial& trial) {
  const int64_t count = trial.one_in(10) ? 70001 : trial.between(0, 200);
  const std::vector<uint8_t> x = trial.bytes(count);
  const std::vector<uint8_t> table = trial.bytes(256);
  std::vector<uint8_t> y(count);
  look_up_levels(x.data(), count, table.data(), y.data());
  for (int64_t index = 0; index < count; ++index) {
    expect(y[index] == table[x[index]], "the table's entry");
  }
}

// For each output position, the weight of each input position.
using Mixture = std::vector<Reals>;

struct Side {
  int64_t input;
  Reaches reaches;
  Mixture mixture;
};

Side pooled_side(Trial& trial, bool may_dilate) {
  Axis axis{1, 1, trial.pick({1, 2, 3, 3, 9}), trial.between(1, 3), 0, may_dilate ? trial.between(1, 2) : 1};
  axis.padding = trial.between(0, axis.taps / 2);
  axis.input = axis.span() + trial.between(0, 5);
  axis.output = (axis.input + 2 * axis.padding - axis.span()) / axis.stride + 1;
  const bool counts_padding = trial.one_in(2);
  Mixture mixture(axis.output, Reals(axis.input));
  for (int64_t output = 0; output < axis.output; ++output) {
    Reals& weights = mixture[output];
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t input = output * axis.stride + tap * axis.dilation - axis.padding;
      if (input >= 0 && input < axis.input) {
        weights[input] = 1;
      }
    }
    const double seen = std::accumulate(weights.begin(), weights.end(), 0.);
    for (double& weight : weights) {
      weight /= counts_padding ? static_cast<double>(axis.taps) : seen;
    }
  }
  return {axis.input, pooling_reaches(axis, counts_padding), mixture};
}

Side resized_side(Trial& trial) {
  const int64_t input = trial.between(1, 6);
  const int64_t output = trial.between(2, 9);
  const bool aligns_corners = trial.one_in(2);
  Mixture mixture(output, Reals(input));
  for (int64_t index = 0; index < output * input; ++index) {
    const auto [position, source] = std::div(index, input);
    const auto ratio = [](int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); };
    const double centre = aligns_corners ? ratio(position * (input - 1), output - 1)
                                         : ratio((2 * position + 1) * input, 2 * output) - .5;
    const double distance = std::clamp(centre, 0., ratio(input - 1, 1)) - ratio(source, 1);
    mixture[position][source] = std::max(0., 1 - std::abs(distance));
  }
  return {input, linear_reaches(input, output, std::nullopt, aligns_corners), mixture};
}

// Joins a pixel into a result: by a weighted sum, or for a maximum wherever the weight is not zero.
void join(const Buffer& x, int64_t first, int64_t channels, double weight, bool is_maximum, double* result) {
  for (int64_t channel = 0; weight != 0 && channel < channels; ++channel) {
    const double value = x.real(first + channel);
    result[channel] = is_maximum ? std::max(result[channel], value) : result[channel] + weight * value;
  }
}

void check_resampling(Trial& trial, const Side& down, const Side& across,
                      void (*compute)(const Resampling&)) {
  const bool is_maximum = compute == pool_maxima;
  const int64_t batch = trial.pick({0, 1, 1, 1, 2});
  const int64_t channels = trial.one_in(40) ? 530 : trial.channels();
  const int64_t inputs = down.input * across.input;
  const auto height = static_cast<int64_t>(down.mixture.size());
  const auto width = static_cast<int64_t>(across.mixture.size());
  const Buffer x = trial.buffer(batch * inputs * channels, false);
  Buffer y = trial.buffer(batch * height * width * channels, !is_maximum && trial.one_in(3));
  y.grid = is_maximum || trial.one_in(2) ? x.grid : y.grid;
  const Image image{x.levels.data(), x.grid, batch, down.input, across.input, channels};
  compute({image, down.reaches, across.reaches, y.output()});

  Reals expected(batch * height * width * channels, is_maximum ? -1e3 : 0);
  for (int64_t pixel = 0; pixel < batch * height * width; ++pixel) {
    for (int64_t source = 0; source < inputs; ++source) {
      const double weight = down.mixture[pixel / width % height][source / across.input] *
                            across.mixture[pixel % width][source % across.input];
      const int64_t first = (pixel / width / height * inputs + source) * channels;
      join(x, first, channels, weight, is_maximum, &expected[pixel * channels]);
    }
  }
  expect_close(y, expected);
}

void maxima(Trial& trial) {
  const Side down = pooled_side(trial, true);
  check_resampling(trial, down, pooled_side(trial, true), pool_maxima);
}

void averages(Trial& trial) {
  const Side down = pooled_side(trial, false);
  const auto average = [](const Resampling& task) { pool_averages(task, std::nullopt); };
  check_resampling(trial, down, pooled_side(trial, false), average);
}

void resizes(Trial& trial) {
  const Side down = resized_side(trial);
  check_resampling(trial, down, resized_side(trial), resize);
}

const Test kTests[] = {
    {"combinations", 1200, combinations},
    {"copies", 300, copies},
    {"planes_to_pixels", 100, planes_to_pixels},
    {"lookups", 90, lookups},
    {"shuffles", 90, shuffles},
    {"maxima", 360, maxima},
    {"averages", 450, averages},
    {"resizes", 300, resizes},
};

}  // namespace

}  // namespace turbo::tests
