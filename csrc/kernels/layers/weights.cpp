#include "layers/weights.h"

#include <cstring>

#include "layers/require.h"

namespace turbo {

namespace {

// It changes with the layout, so that a pack which outlived its library is refused.
constexpr uint32_t kLayoutMark = 0x4A510001;
constexpr int64_t kMostOutputs = int64_t{1} << 28;
// The most that two neighbours may add up to, if their products with any levels are to fit in 16 bits.
constexpr int kPairLimit = 128;

struct Header {
  uint32_t mark;
  uint32_t is_pair_safe;
  WeightShape shape;
};
static_assert(sizeof(Header) == kLine, "what follows the header starts on a cache line");

// Where each part starts, in bytes.
struct Layout {
  int64_t scale;
  int64_t bias;
  int64_t tap_sums;
  int64_t lines;
  int64_t end;

  explicit Layout(const WeightShape& shape) {
    const int64_t per_channel = shape.padded_outputs() * int64_t{sizeof(float)};
    scale = sizeof(Header);
    bias = scale + per_channel;
    tap_sums = bias + per_channel;
    lines = tap_sums + (shape.summed_taps() + 1) * per_channel;
    end = lines + shape.padded_outputs() / kPanel * shape.lines_per_panel() * kLine;
  }
};

int64_t padded_index(const WeightShape& shape, int64_t output) {
  return output / shape.bank_size() * round_up(shape.bank_size(), kPanel) + output % shape.bank_size();
}

// Where an output's first quad is among the lines.
int64_t first_quad(const WeightShape& shape, int64_t output) {
  const int64_t index = padded_index(shape, output);
  return index / kPanel * shape.lines_per_panel() * kLine + index % kPanel * kQuad;
}

// Where the byte of a filter that has this place among its quads is, from the first quad on.
constexpr int64_t line_offset(int64_t place) { return place / kQuad * kLine + place % kQuad; }

// Where each weight of a plain filter is, from the first quad on: a filter's worth for each group of a bank.
Sizes filter_offsets(const WeightShape& shape) {
  const bool goes_by_columns = shape.is_depthwise() && shape.height > 1;
  Sizes offsets;
  for (int64_t input = 0; input < shape.bank_inputs(); ++input) {
    for (int64_t y = 0; y < shape.height; ++y) {
      for (int64_t x = 0; x < shape.width; ++x) {
        const int64_t in_columns = (y / kQuad * shape.width + x) * kQuad + y % kQuad;
        const int64_t in_order = (y * shape.width + x) * shape.bank_inputs() + input;
        offsets.push_back(line_offset(goes_by_columns ? in_columns : in_order));
      }
    }
  }
  return offsets;
}

const int64_t* offsets_for(const WeightShape& shape, const Sizes& offsets, int64_t output) {
  const int64_t group = output / (shape.outputs / shape.groups);
  return &offsets[group * shape.filter_size() % offsets.size()];
}

bool has_safe_pairs(const int8_t* lines, int64_t bytes) {
  int unsafe = 0;
  for (const int8_t* line = lines; line != lines + bytes; line += kLine) {
    for (int at = 0; at < kLine; at += 2) {
      unsafe |= static_cast<int>(std::abs(line[at] + line[at + 1]) > kPairLimit);
    }
  }
  return unsafe == 0;
}

// Where a 4-bit level is, from the output's first quad on.
struct Nibble {
  int64_t offset;
  int shift;

  explicit Nibble(int64_t feature)
      : offset(feature / kGroup * kGroupLines * kLine + feature % kGroup / (2 * kQuad) * kLine +
               feature % kQuad),
        shift(static_cast<int>(feature / kQuad % 2 * 4)) {}

  int read(const int8_t* quads) const { return static_cast<uint8_t>(quads[offset]) >> shift & 15; }
};

constexpr int64_t group_offset(int64_t group) { return ((group + 1) * kGroupLines - 1) * kLine; }

uint32_t read_group(const int8_t* quads, int64_t group) {
  uint32_t both = 0;
  std::memcpy(&both, quads + group_offset(group), sizeof both);
  return both;
}

float float_of_bits(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace

void WeightShape::check() const {
  const auto is_within = [](int64_t size, int64_t most) { return size >= 1 && size <= most; };
  require(is_within(outputs, kMostOutputs), "a layer has 1 to ", kMostOutputs, " outputs, not ", outputs,
          ".");
  require(groups >= 1 && outputs % groups == 0, outputs, " outputs do not divide into ", groups, " groups.");
  require(is_within(inputs, kMostFilterWeights) && is_within(height, kMostFilterWeights) &&
              is_within(width, kMostFilterWeights) && filter_size() <= kMostFilterWeights,
          "a filter has 1 to ", kMostFilterWeights, " weights, not ", inputs, " x ", height, " x ", width,
          ".");
  const bool fits_axes =
      window_axes == 2 || (window_axes == 1 && height == 1) || (window_axes == 0 && taps() == 1);
  require(fits_axes, "a window has at most two axes.");
  require(window_axes > 0 || groups == 1, "a linear layer has no groups.");
  require(bits == 8 || (bits == 4 && window_axes == 0), "weights have 8 bits, or 4 in a linear layer.");
}

int64_t WeightShape::packed_bytes() const { return Layout(*this).end; }

int64_t WeightShape::groups_per_bank() const {
  if (groups == 1 || is_depthwise()) {
    return groups;
  }
  // With an odd number of inputs, sharing would change which weights are paired.
  int64_t count = inputs % 2 == 0 ? std::max<int64_t>(1, kPanel / (outputs / groups)) : 1;
  while (groups % count != 0) {
    --count;
  }
  return count;
}

int64_t WeightShape::lines_per_panel() const {
  if (bits == 4) {
    return divide_up(inputs, kGroup) * kGroupLines;
  }
  return is_depthwise() ? quads_down() * quads_across() : divide_up(taps() * bank_inputs(), kQuad);
}

void pack(const WeightShape& shape, const PlainWeights<From>& plain, uint8_t* packed) {
  const Layout layout(shape);
  std::memset(packed, 0, layout.end);
  auto* lines = reinterpret_cast<int8_t*>(packed + layout.lines);
  const Sizes all_offsets = filter_offsets(shape);
  const int64_t summed_taps = shape.summed_taps();
  const int64_t filter_size = shape.filter_size();
  for (int64_t output = 0; output < shape.outputs; ++output) {
    const int64_t index = padded_index(shape, output);
    reinterpret_cast<float*>(packed + layout.scale)[index] = plain.scale[output];
    reinterpret_cast<float*>(packed + layout.bias)[index] = plain.bias[output];
    const int8_t* filter = plain.levels + output * filter_size;
    int8_t* quads = lines + first_quad(shape, output);
    const int64_t* offsets = offsets_for(shape, all_offsets, output);
    int32_t sum = 0;
    for (int64_t tap = 0; tap < summed_taps; ++tap) {
      for (int64_t at = tap; at < filter_size; at += summed_taps) {
        sum += filter[at];
        quads[offsets[at]] = filter[at];
      }
      reinterpret_cast<int32_t*>(packed + layout.tap_sums)[(tap + 1) * shape.padded_outputs() + index] = sum;
    }
  }
  const Header header{kLayoutMark, has_safe_pairs(lines, layout.end - layout.lines) ? 1U : 0U, shape};
  std::memcpy(packed, &header, sizeof header);
}

void pack(const WeightShape& shape, const PlainWeights4<From>& plain, uint8_t* packed) {
  const Layout layout(shape);
  std::memset(packed, 0, layout.end);
  const int64_t groups = divide_up(shape.inputs, kGroup);
  for (int64_t output = 0; output < shape.outputs; ++output) {
    reinterpret_cast<float*>(packed + layout.scale)[output] = 1;
    reinterpret_cast<float*>(packed + layout.bias)[output] = plain.bias[output];
    const uint8_t* levels = plain.levels + output * divide_up(shape.inputs, 2);
    uint8_t* quads = packed + layout.lines + first_quad(shape, output);
    for (int64_t feature = 0; feature < shape.inputs; ++feature) {
      const Nibble nibble(feature);
      quads[nibble.offset] |= (levels[feature / 2] >> (feature % 2 * 4) & 15) << nibble.shift;
    }
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t at = output * groups + group;
      const uint32_t both = uint32_t{plain.scale[at]} << 16 | plain.zero_point[at];
      std::memcpy(quads + group_offset(group), &both, sizeof both);
    }
  }
  const Header header{kLayoutMark, 1, shape};
  std::memcpy(packed, &header, sizeof header);
}

Weights::Weights(const uint8_t* packed, int64_t bytes) {
  Header header{};
  if (bytes >= int64_t{sizeof header} && reinterpret_cast<uintptr_t>(packed) % alignof(float) == 0) {
    std::memcpy(&header, packed, sizeof header);
  }
  require(header.mark == kLayoutMark, "these weights were not packed by this version of the library.");
  shape_ = header.shape;
  shape_.check();
  const Layout layout(shape_);
  require(bytes == layout.end, "packed weights of this shape have ", layout.end, " bytes, not ", bytes, ".");
  padded_bank_size_ = round_up(shape_.bank_size(), kPanel);
  first_.lines = reinterpret_cast<const int8_t*>(packed + layout.lines);
  first_.lines_per_panel = shape_.lines_per_panel();
  first_.scale = reinterpret_cast<const float*>(packed + layout.scale);
  first_.bias = reinterpret_cast<const float*>(packed + layout.bias);
  first_.tap_sums = reinterpret_cast<const int32_t*>(packed + layout.tap_sums);
  first_.tap_sums_pitch = shape_.padded_outputs();
  first_.channels = 0;
  first_.is_pair_safe = header.is_pair_safe != 0;
}

Panels Weights::panels(int64_t bank, Range channels) const {
  const int64_t first = bank * padded_bank_size_ + channels.begin;
  Panels panels = first_;
  panels.lines += first / kPanel * panels.lines_per_panel * kLine;
  panels.scale += first;
  panels.bias += first;
  panels.tap_sums += first;
  panels.channels = channels.size();
  return panels;
}

void Weights::unpack(const PlainWeights<Into>& plain) const {
  const Sizes all_offsets = filter_offsets(shape_);
  const int64_t filter_size = shape_.filter_size();
  for (int64_t output = 0; output < shape_.outputs; ++output) {
    plain.scale[output] = first_.scale[padded_index(shape_, output)];
    plain.bias[output] = first_.bias[padded_index(shape_, output)];
    const int8_t* quads = first_.lines + first_quad(shape_, output);
    const int64_t* offsets = offsets_for(shape_, all_offsets, output);
    std::transform(offsets, offsets + filter_size, plain.levels + output * filter_size,
                   [=](int64_t offset) { return quads[offset]; });
  }
}

void Weights::unpack(const PlainWeights4<Into>& plain) const {
  const int64_t groups = divide_up(shape_.inputs, kGroup);
  uint8_t* pair = plain.levels;
  for (int64_t output = 0; output < shape_.outputs; ++output) {
    plain.bias[output] = first_.bias[output];
    const int8_t* quads = first_.lines + first_quad(shape_, output);
    for (int64_t feature = 0; feature < shape_.inputs; feature += 2) {
      *pair++ = static_cast<uint8_t>(Nibble(feature).read(quads) | Nibble(feature + 1).read(quads) << 4);
    }
    for (int64_t group = 0; group < groups; ++group) {
      const uint32_t both = read_group(quads, group);
      plain.scale[output * groups + group] = static_cast<uint16_t>(both >> 16);
      plain.zero_point[output * groups + group] = static_cast<uint16_t>(both);
    }
  }
}

void Weights::read_row(int64_t output, float* row) const {
  const int8_t* quads = first_.lines + first_quad(shape_, output);
  if (shape_.bits == 8) {
    const float scale = first_.scale[output];
    for (int64_t feature = 0; feature < shape_.inputs; ++feature) {
      row[feature] = static_cast<float>(quads[line_offset(feature)]) * scale;
    }
    return;
  }
  for (int64_t feature = 0; feature < shape_.inputs; ++feature) {
    const uint32_t both = read_group(quads, feature / kGroup);
    const float steps = static_cast<float>(Nibble(feature).read(quads)) - float_of_bits(both << 16);
    row[feature] = steps * float_of_bits(both & 0xFFFF0000);
  }
}

}  // namespace turbo
