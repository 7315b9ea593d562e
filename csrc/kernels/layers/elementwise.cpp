#include "layers/elementwise.h"

#include <array>
#include <cstring>
#include <numeric>

#include "layers/isa.h"
#include "layers/threads.h"

namespace turbo {

namespace {

// Returns the axes from the innermost to the outermost. An axis of size 1 or stride 0 has no order in memory,
// and goes outside the axes that follow it.
Sizes axes_by_stride(const Sizes& sizes, const Sizes& strides) {
  Sizes axes;
  axes.reserve(sizes.size());
  for (int64_t axis = static_cast<int64_t>(sizes.size()) - 1; axis >= 0; --axis) {
    const auto is_placed = [&](int64_t any) { return sizes[any] != 1 && strides[any] != 0; };
    const auto is_further_out = [&](int64_t other) {
      return is_placed(axis) && is_placed(other) && strides[other] > strides[axis];
    };
    axes.insert(std::find_if(axes.begin(), axes.end(), is_further_out), axis);
  }
  return axes;
}

// The fewest nested loops that visit every element of several tensors, in the memory order of the first. Like
// torch's TensorIterator, it coalesces adjacent axes.
template <size_t kTensors>
class LoopNest {
 public:
  using Offsets = std::array<int64_t, kTensors>;

  struct Loop {
    int64_t size = 1;
    Offsets strides{};
  };

  // An absent tensor has an empty list of strides.
  LoopNest(const Sizes& sizes, const std::array<const Sizes*, kTensors>& strides) {
    for (const int64_t axis : axes_by_stride(sizes, *strides[0])) {
      Loop loop{sizes[axis]};
      for (size_t tensor = 0; tensor < kTensors; ++tensor) {
        loop.strides[tensor] = strides[tensor]->empty() ? 0 : (*strides[tensor])[axis];
      }
      add(loop);
    }
    loops_.resize(std::max<size_t>(loops_.size(), 2));
  }

  const Loop& innermost() const { return loops_[0]; }

  // Calls `visit(offsets, rows, columns)` for each matrix that the two inner loops make, on several threads.
  template <class Visit>
  void for_each_matrix(int64_t cycles, const Visit& visit) const {
    parallel_run(cycles, [&](Shard shard) {
      std::vector<Loop> loops = loops_;
      const auto is_long = [&](const Loop& loop) {
        return loop.size % shard.count == 0 || loop.size > 4 * shard.count;
      };
      Loop& split = *std::find_if(loops.rbegin(), loops.rend() - 1, is_long);
      const Range range = shard.range_of(split.size);
      split.size = range.size();
      if (range.size() > 0) {
        walk(loops, loops.size() - 1, advanced({}, split, range.begin), visit);
      }
    });
  }

 private:
  static Offsets advanced(Offsets offsets, const Loop& loop, int64_t steps) {
    for (size_t tensor = 0; tensor < kTensors; ++tensor) {
      offsets[tensor] += steps * loop.strides[tensor];
    }
    return offsets;
  }

  template <class Visit>
  static void walk(const std::vector<Loop>& loops, size_t depth, const Offsets& offsets, const Visit& visit) {
    if (depth == 1) {
      return visit(offsets, loops[1], loops[0]);
    }
    for (int64_t index = 0; index < loops[depth].size; ++index) {
      walk(loops, depth - 1, advanced(offsets, loops[depth], index), visit);
    }
  }

  void add(const Loop& loop) {
    if (loop.size == 1) {
      return;
    }
    if (!loops_.empty() && advanced({}, loops_.back(), loops_.back().size) == loop.strides) {
      loops_.back().size *= loop.size;
    } else {
      loops_.push_back(loop);
    }
  }

  std::vector<Loop> loops_;
};

// Converts up to four planes of bytes to channels-last pixels, as an RGB image needs. Returns how many pixels
// it converted, and leaves the last ones to the caller.
int64_t interleave_planes(const uint8_t* first_plane, int64_t plane_stride, int64_t planes, int64_t pixels,
                          uint8_t* dst) {
  constexpr int kChunk = 4 * kMaxVectorBytes;
  InterleaveSources sources{};
  for (int lane = 0; lane < kKR; ++lane) {
    sources.pixels[lane] = first_plane + lane % planes * plane_stride;
  }
  alignas(kMaxVectorBytes) uint32_t words[kChunk];
  int64_t done = 0;
  for (; done + kChunk + kKR <= pixels; done += kChunk) {
    kernels().interleave({&sources, 1, done, kChunk, nullptr, reinterpret_cast<uint8_t*>(words), 0});
    // With fewer than four planes, the next pixel overwrites the extra bytes of each word.
#pragma GCC unroll 8
    for (const uint32_t word : words) {
      std::memcpy(dst, &word, sizeof word);
      dst += planes;
    }
  }
  return done;
}

template <class Element>
void copy_as(const Sizes& sizes, const void* src, const Sizes& src_strides, void* dst,
             const Sizes& dst_strides) {
  const LoopNest<2> loops(sizes, {&dst_strides, &src_strides});
  loops.for_each_matrix(element_count(sizes) / 2, [=](auto offsets, const auto rows, const auto columns) {
    Element* to = static_cast<Element*>(dst) + offsets[0];
    const Element* from = static_cast<const Element*>(src) + offsets[1];
    if (columns.strides[0] == 1 && columns.strides[1] == 1) {
      for (int64_t row = 0; row < rows.size; ++row) {
        std::copy_n(from + row * rows.strides[1], columns.size, to + row * rows.strides[0]);
      }
      return;
    }
    int64_t interleaved = 0;
    if constexpr (sizeof(Element) == 1) {
      if (columns.size <= kKR && columns.strides[0] == 1 && rows.strides[0] == columns.size &&
          rows.strides[1] == 1) {
        interleaved = interleave_planes(from, columns.strides[1], columns.size, rows.size, to);
      }
    }
    // This case is usually a transpose, so each chunk of rows is copied column by column.
    constexpr int64_t kChunk = 64;
    for (int64_t chunk = interleaved; chunk < rows.size; chunk += kChunk) {
      const int64_t end = std::min(rows.size, chunk + kChunk);
      for (int64_t column = 0; column < columns.size; ++column) {
        Element* column_to = to + column * columns.strides[0];
        const Element* column_from = from + column * columns.strides[1];
#pragma GCC unroll 4
        for (int64_t row = chunk; row < end; ++row) {
          column_to[row * rows.strides[0]] = column_from[row * rows.strides[1]];
        }
      }
    }
  });
}

int64_t element_size(bool is_float) { return is_float ? sizeof(float) : 1; }

bool is_plain_copy(const ElementwiseLayer& layer) {
  const InputView& x = layer.x.values;
  return !x.is_float && !layer.y.is_float && x.qparams == layer.y.qparams &&
         layer.activation.kind == ActivationKind::kNone && layer.factor.values.data == nullptr &&
         layer.addend.values.data == nullptr;
}

// The kernel reads contiguously along the output's innermost axis, so an operand with another layout is
// copied first.
void run_with_copied_input(ElementwiseLayer layer, StridedInput ElementwiseLayer::* member) {
  StridedInput& operand = layer.*member;
  const int64_t bytes = element_size(operand.values.is_float);
  const Scratch<char> copy(element_count(layer.sizes) * bytes);
  const Sizes strides = dense_strides(layer.sizes, layer.y_strides);
  copy_elements(layer.sizes, bytes, operand.values.data, operand.strides, copy.data(), strides);
  operand.values.data = copy.data();
  operand.strides = strides;
  run_elementwise(layer);
}

// The kernel also writes contiguously, so an output with gaps along that axis goes through a temporary
// buffer.
void run_with_copied_output(ElementwiseLayer layer) {
  const OutputView y = layer.y;
  const Sizes y_strides = layer.y_strides;
  const Scratch<char> dense(element_count(layer.sizes) * element_size(y.is_float));
  layer.y.data = dense.data();
  layer.y_strides = dense_strides(layer.sizes, y_strides);
  run_elementwise(layer);
  copy_elements(layer.sizes, element_size(y.is_float), dense.data(), layer.y_strides, y.data, y_strides);
}

}  // namespace

int64_t element_count(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Sizes dense_strides(const Sizes& sizes, const Sizes& like) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (const int64_t axis : axes_by_stride(sizes, like)) {
    strides[axis] = stride;
    const bool overflows = __builtin_mul_overflow(stride, std::max<int64_t>(sizes[axis], 1), &stride);
    require(!overflows, "a tensor of sizes ", sizes, " is too large.");
  }
  return strides;
}

void copy_elements(const Sizes& sizes, int64_t element_bytes, const void* src, const Sizes& src_strides,
                   void* dst, const Sizes& dst_strides) {
  if (element_count(sizes) == 0) {
    return;
  }
  switch (element_bytes) {
    case 1:
      return copy_as<uint8_t>(sizes, src, src_strides, dst, dst_strides);
    case 2:
      return copy_as<uint16_t>(sizes, src, src_strides, dst, dst_strides);
    case 4:
      return copy_as<uint32_t>(sizes, src, src_strides, dst, dst_strides);
    default:
      return copy_as<uint64_t>(sizes, src, src_strides, dst, dst_strides);
  }
}

void run_elementwise(const ElementwiseLayer& layer) {
  const int64_t count = element_count(layer.sizes);
  if (count == 0 || is_plain_copy(layer)) {
    return copy_elements(layer.sizes, 1, layer.x.values.data, layer.x.strides, layer.y.data, layer.y_strides);
  }
  const LoopNest<4> loops(layer.sizes,
                          {&layer.y_strides, &layer.x.strides, &layer.factor.strides, &layer.addend.strides});
  if (loops.innermost().strides[0] > 1) {
    return run_with_copied_output(layer);
  }
  static constexpr std::array kOperands = {&ElementwiseLayer::x, &ElementwiseLayer::factor,
                                           &ElementwiseLayer::addend};
  for (size_t index = 0; index < kOperands.size(); ++index) {
    if (loops.innermost().strides[index + 1] > 1) {
      return run_with_copied_input(layer, kOperands[index]);
    }
  }
  const Epilogue epilogue = make_epilogue(layer.activation, layer.y);
  const auto elementwise = kernels().elementwise;
  loops.for_each_matrix(count / 2, [&](const auto& offsets, const auto& rows, const auto& columns) {
    const auto operand = [&](size_t index) {
      const InputView& values = (layer.*kOperands[index - 1]).values;
      const char* data =
          static_cast<const char*>(values.data) + offsets[index] * element_size(values.is_float);
      const bool is_broadcast = columns.strides[index] == 0;
      return ElementwiseOperand{data,
                                values.is_float,
                                is_broadcast,
                                rows.strides[index],
                                values.qparams.scale,
                                values.qparams.zero_point};
    };
    elementwise({operand(1), operand(2), operand(3), rows.size, columns.size, offsets[0], rows.strides[0]},
                epilogue);
  });
}

}  // namespace turbo
