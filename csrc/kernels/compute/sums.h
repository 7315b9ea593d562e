// The inner loops: three ways to add up a tile of rows by vectors of channels.
//
// Each has `value<kRows>(strip, span, first_row, values)`, which gives the tile's sums as floats.
#pragma once

#include "compute/finish.h"

namespace turbo::JITQUANT_SET {

JITQUANT_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

// The weights of a few vectors of channels, and what all their tiles have in common.
template <int kVectors>
struct Strip {
  const int8_t* lines;
  int64_t panel_bytes;
  int64_t source_shift;
  bool is_pair_safe;
  // While a strip is used, the next one is fetched from memory a little at a time.
  uintptr_t ahead;
  uintptr_t ahead_step;
  // What sums start from, so that the zero point cancels.
  Ints start[kVectors];
  // The sums that a matrix unit has made, row by row.
  const Ints* begun;

  JITQUANT_INLINE Ints weights(const int8_t* line, int vector) const {
    const int channel = vector * kLanes;
    return load<Ints>(line + channel / kPanel * panel_bytes + channel % kPanel * kQuad);
  }

  // A tile of one row is done so soon that it must fetch as many lines as it uses.
  template <int kRows>
  JITQUANT_INLINE void fetch_next(const int8_t* line) {
    if constexpr (kRows == 1) {
      constexpr int kPanels = divide_up(kVectors * kLanes, kPanel);
      JITQUANT_UNROLL for (int panel = kPanels; panel < 2 * kPanels; ++panel) {
        fetch(reinterpret_cast<uintptr_t>(line) + panel * panel_bytes);
      }
    } else {
      fetch(ahead);
      ahead += ahead_step;
    }
  }
};

JITQUANT_INLINE Ints shifted(Ints levels) { return Ints(Bytes(levels) ^ uint8_t{kLevelShift}); }

// Two products of a level under 128, or of just 128, fit in 16 bits whatever the weights are.
template <bool kInHalves>
JITQUANT_INLINE Ints add_products(Ints sums, Ints levels, Ints weights) {
  if constexpr (kInHalves) {
    const Ints low = levels & 0x7F7F7F7F;
    return dot(dot(sums, low, weights), levels ^ low, weights);
  } else {
    return dot(sums, shifted(levels), weights);
  }
}

// Sums of 8-bit weights, where `Reader::add` says how a run of a row meets them.
template <class Reader>
struct WholeSums {
  static constexpr int kRowsAtMost = kTileRows;
  static constexpr int kSourceBytesPerChannel = Reader::kSourceBytesPerChannel;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void value(Strip<kVectors>& strip, const Span& span, int first_row,
                                    Floats (&values)[kRows][kVectors]) {
    if constexpr (kSaturates) {
      if (!strip.is_pair_safe) {
        return value_by<true>(strip, span, first_row, values);
      }
    }
    value_by<false>(strip, span, first_row, values);
  }

  template <bool kInHalves, int kRows, int kVectors>
  static JITQUANT_INLINE void value_by(Strip<kVectors>& strip, const Span& span, int first_row,
                                       Floats (&values)[kRows][kVectors]) {
    const uint8_t* sources[kRows];
    Ints sums[kRows][kVectors];
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      sources[row] = span.sources[first_row + row];
      sums[row][vector] = strip.start[vector];
    });
    for (const Run* run = span.runs; run != span.runs + span.run_count; ++run) {
      Reader::template add<kInHalves>(strip, sources, *run, sums);
    }
    for_each_in_tile<kRows, kVectors>(
        [&](int row, int vector) { values[row][vector] = to_floats(sums[row][vector]); });
  }
};

// Every channel reads the same quads.
struct SharedQuads {
  static constexpr int kSourceBytesPerChannel = 0;

  template <bool kInHalves, int kRows, int kVectors>
  static JITQUANT_INLINE void add(Strip<kVectors>& strip, const uint8_t* (&sources)[kRows], const Run& run,
                                  Ints (&sums)[kRows][kVectors]) {
    const int8_t* line = strip.lines + int64_t{run.first_quad} * kLine;
    int64_t offset = run.offset + strip.source_shift;
    const int64_t end = offset + int64_t{run.quads} * kQuad;
    do {
      strip.template fetch_next<kRows>(line);
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
        const Ints levels = splat_quad(sources[row] + offset);
        sums[row][vector] = add_products<kInHalves>(sums[row][vector], levels, strip.weights(line, vector));
      });
      line += kLine;
      offset += kQuad;
    } while (offset != end);
  }
};

// Each channel reads a quad of its own.
struct OwnQuads {
  static constexpr int kSourceBytesPerChannel = kQuad;

  template <bool kInHalves, int kRows, int kVectors>
  static JITQUANT_INLINE void add(Strip<kVectors>& strip, const uint8_t* (&sources)[kRows], const Run& run,
                                  Ints (&sums)[kRows][kVectors]) {
    const int8_t* line = strip.lines + int64_t{run.first_quad} * kLine;
    const int64_t offset = run.offset + strip.source_shift;
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
      const auto levels = load<Ints>(sources[row] + offset + vector * kVectorBytes);
      sums[row][vector] = add_products<kInHalves>(sums[row][vector], levels, strip.weights(line, vector));
    });
  }
};

// Sums of 4-bit weights, scaled group by group. Here the weights are the unsigned factor, and the rows
// the signed one, so no pair can saturate and a zero point needs only the sum of a row's group.
struct GroupSums {
  static constexpr int kRowsAtMost = kTileRows > 4 ? 4 : kTileRows;
  static constexpr int kSourceBytesPerChannel = 0;

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void value(Strip<kVectors>& strip, const Span& span, int first_row,
                                    Floats (&values)[kRows][kVectors]) {
    const int64_t groups = strip.panel_bytes / (kGroupLines * kLine);
    const float* group_sums = span.group_sums + first_row * groups;
    const int8_t* line = strip.lines;
    for_each_in_tile<kRows, kVectors>([&](int row, int vector) { values[row][vector] = Floats{}; });
    for (int64_t group = 0; group < groups; ++group, line += kLine) {
      Ints sums[kRows][kVectors] = {};
      JITQUANT_UNROLL for (int feature = 0; feature < kGroup; feature += 2 * kQuad, line += kLine) {
        strip.template fetch_next<kRows>(line);
        add_line(strip, line, span.sources + first_row, group * kGroup + feature, sums);
      }
      strip.template fetch_next<kRows>(line);
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
        const auto both = Words(strip.weights(line, vector));
        const Floats correction = splat(-group_sums[row * groups + group]);
        const Floats sum = multiply_add(Floats(both << 16), correction, to_floats(sums[row][vector]));
        values[row][vector] = multiply_add(sum, Floats(both & 0xFFFF0000), values[row][vector]);
      });
    }
  }

  template <int kRows, int kVectors>
  static JITQUANT_INLINE void add_line(const Strip<kVectors>& strip, const int8_t* line,
                                       const uint8_t* const* sources, int64_t feature,
                                       Ints (&sums)[kRows][kVectors]) {
    JITQUANT_UNROLL for (int half = 0; half < 2; ++half) {
      for_each_in_tile<kRows, kVectors>([&](int row, int vector) {
        const auto weights = Ints(Words(strip.weights(line, vector)) >> (4 * half)) & 0x0F0F0F0F;
        sums[row][vector] =
            dot(sums[row][vector], weights, splat_quad(sources[row] + feature + half * kQuad));
      });
    }
  }
};

}  // namespace turbo::JITQUANT_SET
