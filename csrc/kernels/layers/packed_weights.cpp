#include "layers/packed_weights.h"

#include <cstring>

#include "layers/require.h"

namespace turbo {

namespace {

// This number identifies the layout, and must change with it. A pack with any other number is rejected.
constexpr uint32_t kLayoutMagic = 0x4A510001;
constexpr int64_t kMaxOutputs = int64_t{1} << 28;
// If two adjacent weights sum to at most this magnitude, their products with any two inputs sum within 16
// bits.
constexpr int kPairLimit = 128;

struct PackHeader {
  uint32_t magic;
  uint32_t is_pair_safe;
  WeightShape shape;
};
static_assert(sizeof(PackHeader) == kCacheLine, "what follows the header must start on a cache line");

// The byte offset of each part of a pack.
struct PackLayout {
  int64_t scale;
  int64_t bias;
  int64_t tap_sums;
  int64_t packed_rows;
  int64_t end;

  explicit PackLayout(const WeightShape& shape) {
    const int64_t per_channel = shape.padded_outputs() * int64_t{sizeof(float)};
    scale = sizeof(PackHeader);
    bias = scale + per_channel;
    tap_sums = bias + per_channel;
    packed_rows = tap_sums + (shape.summed_taps() + 1) * per_channel;
    end = packed_rows + shape.padded_outputs() / kNR * shape.packed_rows_per_block() * kPackedRowBytes;
  }
};

int64_t padded_index(const WeightShape& shape, int64_t output) {
  return output / shape.merged_group_outputs() * round_up(shape.merged_group_outputs(), kNR) +
         output % shape.merged_group_outputs();
}

// Returns the byte offset of an output channel's first K group, from the start of the packed rows.
int64_t channel_offset(const WeightShape& shape, int64_t output) {
  const int64_t index = padded_index(shape, output);
  return index / kNR * shape.packed_rows_per_block() * kPackedRowBytes + index % kNR * kKR;
}

// Returns the byte offset of a channel's k-th weight, from that channel's first K group.
constexpr int64_t offset_of_k(int64_t k) { return k / kKR * kPackedRowBytes + k % kKR; }

// Returns the packed offset of each weight of an unpacked filter, from the channel's first K group. The list
// has one filter's offsets for each group in a merged group.
Sizes filter_offsets(const WeightShape& shape) {
  const bool is_column_major = shape.is_depthwise() && shape.height > 1;
  Sizes offsets;
  for (int64_t input = 0; input < shape.merged_group_inputs(); ++input) {
    for (int64_t y = 0; y < shape.height; ++y) {
      for (int64_t x = 0; x < shape.width; ++x) {
        const int64_t column_major = (y / kKR * shape.width + x) * kKR + y % kKR;
        const int64_t row_major = (y * shape.width + x) * shape.merged_group_inputs() + input;
        offsets.push_back(offset_of_k(is_column_major ? column_major : row_major));
      }
    }
  }
  return offsets;
}

const int64_t* offsets_for(const WeightShape& shape, const Sizes& offsets, int64_t output) {
  const int64_t group = output / (shape.outputs / shape.groups);
  return &offsets[group * shape.filter_size() % offsets.size()];
}

bool has_safe_pairs(const int8_t* packed_rows, int64_t bytes) {
  int unsafe = 0;
  for (const int8_t* packed_row = packed_rows; packed_row != packed_rows + bytes;
       packed_row += kPackedRowBytes) {
    for (int pos = 0; pos < kPackedRowBytes; pos += 2) {
      unsafe |= static_cast<int>(std::abs(packed_row[pos] + packed_row[pos + 1]) > kPairLimit);
    }
  }
  return unsafe == 0;
}

// The position of a 4-bit weight, from its channel's first K group.
struct Nibble {
  int64_t offset;
  int shift;

  explicit Nibble(int64_t feature)
      : offset(feature / kInt4GroupSize * kInt4GroupRows * kPackedRowBytes +
               feature % kInt4GroupSize / (2 * kKR) * kPackedRowBytes + feature % kKR),
        shift(static_cast<int>(feature / kKR % 2 * 4)) {}

  int read(const int8_t* channel_weights) const {
    return static_cast<uint8_t>(channel_weights[offset]) >> shift & 15;
  }
};

constexpr int64_t qparams_offset(int64_t group) {
  return ((group + 1) * kInt4GroupRows - 1) * kPackedRowBytes;
}

uint32_t read_qparams(const int8_t* channel_weights, int64_t group) {
  uint32_t qparams = 0;
  std::memcpy(&qparams, channel_weights + qparams_offset(group), sizeof qparams);
  return qparams;
}

float float_of_bits(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace

void WeightShape::check() const {
  const auto is_within = [](int64_t size, int64_t limit) { return size >= 1 && size <= limit; };
  require(is_within(outputs, kMaxOutputs), "a layer has 1 to ", kMaxOutputs, " outputs, not ", outputs, ".");
  require(groups >= 1 && outputs % groups == 0, outputs, " outputs do not divide into ", groups, " groups.");
  require(is_within(inputs, kMaxFilterSize) && is_within(height, kMaxFilterSize) &&
              is_within(width, kMaxFilterSize) && filter_size() <= kMaxFilterSize,
          "a filter has 1 to ", kMaxFilterSize, " weights, not ", inputs, " x ", height, " x ", width, ".");
  const bool is_flat =
      window_axes == 2 || (window_axes == 1 && height == 1) || (window_axes == 0 && taps() == 1);
  require(depth > 0 ? window_axes == 3 && height % depth == 0 : depth == 0 && is_flat,
          "a window has at most three axes.");
  require(window_axes > 0 || groups == 1, "a linear layer has no groups.");
  require(bits == 8 || (bits == 4 && window_axes == 0), "weights have 8 bits, or 4 in a linear layer.");
}

int64_t WeightShape::packed_bytes() const { return PackLayout(*this).end; }

int64_t WeightShape::groups_to_merge() const {
  if (groups == 1 || is_depthwise()) {
    return groups;
  }
  // With an odd number of inputs, merging would change which weights are adjacent, and so could make them
  // unsafe for AVX2.
  int64_t count = inputs % 2 == 0 ? std::max<int64_t>(1, kNR / (outputs / groups)) : 1;
  while (groups % count != 0) {
    --count;
  }
  return count;
}

int64_t WeightShape::packed_rows_per_block() const {
  if (bits == 4) {
    return divide_up(inputs, kInt4GroupSize) * kInt4GroupRows;
  }
  return is_depthwise() ? vertical_k_groups() * horizontal_k_groups()
                        : divide_up(taps() * merged_group_inputs(), kKR);
}

void pack(const WeightShape& shape, const UnpackedWeights8<ConstPointer>& unpacked, uint8_t* packed) {
  const PackLayout layout(shape);
  std::memset(packed, 0, layout.end);
  auto* packed_rows = reinterpret_cast<int8_t*>(packed + layout.packed_rows);
  const Sizes all_offsets = filter_offsets(shape);
  const int64_t summed_taps = shape.summed_taps();
  const int64_t filter_size = shape.filter_size();
  for (int64_t output = 0; output < shape.outputs; ++output) {
    const int64_t index = padded_index(shape, output);
    reinterpret_cast<float*>(packed + layout.scale)[index] = unpacked.scale[output];
    reinterpret_cast<float*>(packed + layout.bias)[index] = unpacked.bias[output];
    const int8_t* filter = unpacked.quantized + output * filter_size;
    int8_t* channel_weights = packed_rows + channel_offset(shape, output);
    const int64_t* offsets = offsets_for(shape, all_offsets, output);
    int32_t sum = 0;
    for (int64_t tap = 0; tap < summed_taps; ++tap) {
      for (int64_t pos = tap; pos < filter_size; pos += summed_taps) {
        sum += filter[pos];
        channel_weights[offsets[pos]] = filter[pos];
      }
      reinterpret_cast<int32_t*>(packed + layout.tap_sums)[(tap + 1) * shape.padded_outputs() + index] = sum;
    }
  }
  const PackHeader header{kLayoutMagic,
                          has_safe_pairs(packed_rows, layout.end - layout.packed_rows) ? 1U : 0U, shape};
  std::memcpy(packed, &header, sizeof header);
}

void pack(const WeightShape& shape, const UnpackedWeights4<ConstPointer>& unpacked, uint8_t* packed) {
  const PackLayout layout(shape);
  std::memset(packed, 0, layout.end);
  const int64_t groups = divide_up(shape.inputs, kInt4GroupSize);
  for (int64_t output = 0; output < shape.outputs; ++output) {
    reinterpret_cast<float*>(packed + layout.scale)[output] = 1;
    reinterpret_cast<float*>(packed + layout.bias)[output] = unpacked.bias[output];
    const uint8_t* quantized = unpacked.quantized + output * divide_up(shape.inputs, 2);
    uint8_t* channel_weights = packed + layout.packed_rows + channel_offset(shape, output);
    for (int64_t feature = 0; feature < shape.inputs; ++feature) {
      const Nibble nibble(feature);
      channel_weights[nibble.offset] |= (quantized[feature / 2] >> (feature % 2 * 4) & 15) << nibble.shift;
    }
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t pos = output * groups + group;
      const uint32_t qparams = uint32_t{unpacked.scale[pos]} << 16 | unpacked.zero_point[pos];
      std::memcpy(channel_weights + qparams_offset(group), &qparams, sizeof qparams);
    }
  }
  const PackHeader header{kLayoutMagic, 1, shape};
  std::memcpy(packed, &header, sizeof header);
}

PackedWeights::PackedWeights(const uint8_t* packed, int64_t bytes) {
  PackHeader header{};
  if (bytes >= int64_t{sizeof header} && reinterpret_cast<uintptr_t>(packed) % alignof(float) == 0) {
    std::memcpy(&header, packed, sizeof header);
  }
  require(header.magic == kLayoutMagic, "these weights were not packed by this version of the library.");
  shape_ = header.shape;
  shape_.check();
  const PackLayout layout(shape_);
  require(bytes == layout.end, "packed weights of this shape have ", layout.end, " bytes, not ", bytes, ".");
  padded_group_outputs_ = round_up(shape_.merged_group_outputs(), kNR);
  first_group_.packed_rows = reinterpret_cast<const int8_t*>(packed + layout.packed_rows);
  first_group_.packed_rows_per_block = shape_.packed_rows_per_block();
  first_group_.scale = reinterpret_cast<const float*>(packed + layout.scale);
  first_group_.bias = reinterpret_cast<const float*>(packed + layout.bias);
  first_group_.tap_sums = reinterpret_cast<const int32_t*>(packed + layout.tap_sums);
  first_group_.tap_sums_stride = shape_.padded_outputs();
  first_group_.channels = 0;
  first_group_.is_pair_safe = header.is_pair_safe != 0;
}

NrBlocks PackedWeights::nr_blocks(int64_t merged_group, Range channels) const {
  const int64_t first = merged_group * padded_group_outputs_ + channels.begin;
  NrBlocks nr_blocks = first_group_;
  nr_blocks.packed_rows += first / kNR * nr_blocks.packed_rows_per_block * kPackedRowBytes;
  nr_blocks.scale += first;
  nr_blocks.bias += first;
  nr_blocks.tap_sums += first;
  nr_blocks.channels = channels.size();
  return nr_blocks;
}

void PackedWeights::unpack(const UnpackedWeights8<MutablePointer>& unpacked) const {
  const Sizes all_offsets = filter_offsets(shape_);
  const int64_t filter_size = shape_.filter_size();
  for (int64_t output = 0; output < shape_.outputs; ++output) {
    unpacked.scale[output] = first_group_.scale[padded_index(shape_, output)];
    unpacked.bias[output] = first_group_.bias[padded_index(shape_, output)];
    const int8_t* channel_weights = first_group_.packed_rows + channel_offset(shape_, output);
    const int64_t* offsets = offsets_for(shape_, all_offsets, output);
    std::transform(offsets, offsets + filter_size, unpacked.quantized + output * filter_size,
                   [=](int64_t offset) { return channel_weights[offset]; });
  }
}

void PackedWeights::unpack(const UnpackedWeights4<MutablePointer>& unpacked) const {
  const int64_t groups = divide_up(shape_.inputs, kInt4GroupSize);
  uint8_t* pair = unpacked.quantized;
  for (int64_t output = 0; output < shape_.outputs; ++output) {
    unpacked.bias[output] = first_group_.bias[output];
    const int8_t* channel_weights = first_group_.packed_rows + channel_offset(shape_, output);
    for (int64_t feature = 0; feature < shape_.inputs; feature += 2) {
      *pair++ = static_cast<uint8_t>(Nibble(feature).read(channel_weights) |
                                     Nibble(feature + 1).read(channel_weights) << 4);
    }
    for (int64_t group = 0; group < groups; ++group) {
      const uint32_t qparams = read_qparams(channel_weights, group);
      unpacked.scale[output * groups + group] = static_cast<uint16_t>(qparams >> 16);
      unpacked.zero_point[output * groups + group] = static_cast<uint16_t>(qparams);
    }
  }
}

void PackedWeights::read_row(int64_t output, float* row) const {
  const int8_t* channel_weights = first_group_.packed_rows + channel_offset(shape_, output);
  if (shape_.bits == 8) {
    const float scale = first_group_.scale[output];
    int64_t feature = 0;
    for (; feature + kKR <= shape_.inputs; feature += kKR, channel_weights += kPackedRowBytes) {
      using KGroup = int8_t __attribute__((vector_size(kKR)));
      using Floats = float __attribute__((vector_size(kKR * sizeof(float))));
      KGroup k_group;
      std::memcpy(&k_group, channel_weights, sizeof k_group);
      const Floats dequantized = __builtin_convertvector(k_group, Floats) * scale;
      std::memcpy(row + feature, &dequantized, sizeof dequantized);
    }
    for (; feature < shape_.inputs; ++feature) {
      row[feature] = static_cast<float>(*channel_weights++) * scale;
    }
    return;
  }
  for (int64_t feature = 0; feature < shape_.inputs; ++feature) {
    const uint32_t qparams = read_qparams(channel_weights, feature / kInt4GroupSize);
    const float centered =
        static_cast<float>(Nibble(feature).read(channel_weights)) - float_of_bits(qparams << 16);
    row[feature] = centered * float_of_bits(qparams & 0xFFFF0000);
  }
}

}  // namespace turbo
