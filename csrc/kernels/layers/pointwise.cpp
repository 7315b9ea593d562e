#include "layers/pointwise.h"

#include <array>
#include <cstring>
#include <numeric>

#include "layers/instruction_sets.h"
#include "layers/threads.h"

namespace turbo {

namespace {

// The axes from the innermost out. Those that have no place in memory go outside the later ones.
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

// The fewest nested loops that visit every element of several tensors, in the memory order of the first.
template <size_t kTensors>
class Loops {
 public:
  using Offsets = std::array<int64_t, kTensors>;

  struct Loop {
    int64_t size = 1;
    Offsets strides{};
  };

  // A tensor that is absent has no strides.
  Loops(const Sizes& sizes, const std::array<const Sizes*, kTensors>& strides) {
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
    in_parallel(cycles, [&](Share share) {
      std::vector<Loop> loops = loops_;
      const auto is_long = [&](const Loop& loop) {
        return loop.size % share.count == 0 || loop.size > 4 * share.count;
      };
      Loop& shared = *std::find_if(loops.rbegin(), loops.rend() - 1, is_long);
      const Range own = share.of(shared.size);
      shared.size = own.size();
      if (own.size() > 0) {
        walk(loops, loops.size() - 1, moved({}, shared, own.begin), visit);
      }
    });
  }

 private:
  static Offsets moved(Offsets offsets, const Loop& loop, int64_t steps) {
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
      walk(loops, depth - 1, moved(offsets, loops[depth], index), visit);
    }
  }

  void add(const Loop& loop) {
    if (loop.size == 1) {
      return;
    }
    if (!loops_.empty() && moved({}, loops_.back(), loops_.back().size) == loop.strides) {
      loops_.back().size *= loop.size;
    } else {
      loops_.push_back(loop);
    }
  }

  std::vector<Loop> loops_;
};

// Makes pixels of up to four planes of bytes, as a photograph needs. It gives how many, and leaves a few.
int64_t weave_planes(const uint8_t* first_plane, int64_t plane_stride, int64_t planes, int64_t pixels,
                     uint8_t* target) {
  constexpr int kBand = 4 * kWidestVector;
  QuadSources sources{};
  for (int lane = 0; lane < kQuad; ++lane) {
    sources.pixels[lane] = first_plane + lane % planes * plane_stride;
  }
  alignas(kWidestVector) uint32_t quads[kBand];
  int64_t done = 0;
  for (; done + kBand + kQuad <= pixels; done += kBand) {
    kernels().interleave({&sources, 1, done, kBand, nullptr, reinterpret_cast<uint8_t*>(quads), 0});
    // What a quad has too many, the next pixel overwrites.
#pragma GCC unroll 8
    for (const uint32_t quad : quads) {
      std::memcpy(target, &quad, sizeof quad);
      target += planes;
    }
  }
  return done;
}

template <class Element>
void copy_as(const Sizes& sizes, const void* source, const Sizes& source_strides, void* target,
             const Sizes& target_strides) {
  const Loops<2> loops(sizes, {&target_strides, &source_strides});
  loops.for_each_matrix(element_count(sizes) / 2, [=](auto offsets, const auto rows, const auto columns) {
    Element* to = static_cast<Element*>(target) + offsets[0];
    const Element* from = static_cast<const Element*>(source) + offsets[1];
    if (columns.strides[0] == 1 && columns.strides[1] == 1) {
      for (int64_t row = 0; row < rows.size; ++row) {
        std::copy_n(from + row * rows.strides[1], columns.size, to + row * rows.strides[0]);
      }
      return;
    }
    int64_t woven = 0;
    if constexpr (sizeof(Element) == 1) {
      if (columns.size <= kQuad && columns.strides[0] == 1 && rows.strides[0] == columns.size &&
          rows.strides[1] == 1) {
        woven = weave_planes(from, columns.strides[1], columns.size, rows.size, to);
      }
    }
    // This is mostly a transposition, so a band of rows is copied column by column.
    constexpr int64_t kBand = 64;
    for (int64_t band = woven; band < rows.size; band += kBand) {
      const int64_t end = std::min(rows.size, band + kBand);
      for (int64_t column = 0; column < columns.size; ++column) {
        Element* column_to = to + column * columns.strides[0];
        const Element* column_from = from + column * columns.strides[1];
#pragma GCC unroll 4
        for (int64_t row = band; row < end; ++row) {
          column_to[row * rows.strides[0]] = column_from[row * rows.strides[1]];
        }
      }
    }
  });
}

int64_t bytes_each(bool is_float) { return is_float ? sizeof(float) : 1; }

bool only_moves_levels(const Pointwise& task) {
  const Input& x = task.x.values;
  return !x.is_float && !task.y.is_float && x.grid == task.y.grid && task.activation.curve == Curve::kNone &&
         task.factor.values.data == nullptr && task.addend.values.data == nullptr;
}

// The kernel reads along the result's innermost axis, so an operand that lies another way is copied first.
void compute_from_copy(Pointwise task, Strided Pointwise::* member) {
  Strided& operand = task.*member;
  const int64_t bytes = bytes_each(operand.values.is_float);
  const Scratch<char> copy(element_count(task.sizes) * bytes);
  const Sizes strides = dense_strides(task.sizes, task.y_strides);
  copy_elements(task.sizes, bytes, operand.values.data, operand.strides, copy.data(), strides);
  operand.values.data = copy.data();
  operand.strides = strides;
  compute_pointwise(task);
}

// It writes along that axis too, so a result with gaps there is made elsewhere first.
void compute_by_copy(Pointwise task) {
  const Output y = task.y;
  const Sizes y_strides = task.y_strides;
  const Scratch<char> dense(element_count(task.sizes) * bytes_each(y.is_float));
  task.y.data = dense.data();
  task.y_strides = dense_strides(task.sizes, y_strides);
  compute_pointwise(task);
  copy_elements(task.sizes, bytes_each(y.is_float), dense.data(), task.y_strides, y.data, y_strides);
}

}  // namespace

int64_t element_count(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Sizes dense_strides(const Sizes& sizes, const Sizes& model) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (const int64_t axis : axes_by_stride(sizes, model)) {
    strides[axis] = stride;
    const bool overflows = __builtin_mul_overflow(stride, std::max<int64_t>(sizes[axis], 1), &stride);
    require(!overflows, "a tensor of sizes ", sizes, " is too large.");
  }
  return strides;
}

void copy_elements(const Sizes& sizes, int64_t element_bytes, const void* source, const Sizes& source_strides,
                   void* target, const Sizes& target_strides) {
  if (element_count(sizes) == 0) {
    return;
  }
  switch (element_bytes) {
    case 1:
      return copy_as<uint8_t>(sizes, source, source_strides, target, target_strides);
    case 2:
      return copy_as<uint16_t>(sizes, source, source_strides, target, target_strides);
    case 4:
      return copy_as<uint32_t>(sizes, source, source_strides, target, target_strides);
    default:
      return copy_as<uint64_t>(sizes, source, source_strides, target, target_strides);
  }
}

void compute_pointwise(const Pointwise& task) {
  const int64_t count = element_count(task.sizes);
  if (count == 0 || only_moves_levels(task)) {
    return copy_elements(task.sizes, 1, task.x.values.data, task.x.strides, task.y.data, task.y_strides);
  }
  const Loops<4> loops(task.sizes,
                       {&task.y_strides, &task.x.strides, &task.factor.strides, &task.addend.strides});
  if (loops.innermost().strides[0] > 1) {
    return compute_by_copy(task);
  }
  static constexpr std::array kOperands = {&Pointwise::x, &Pointwise::factor, &Pointwise::addend};
  for (size_t index = 0; index < kOperands.size(); ++index) {
    if (loops.innermost().strides[index + 1] > 1) {
      return compute_from_copy(task, kOperands[index]);
    }
  }
  const Finish finish = finish_of(task.activation, task.y);
  const auto combine = kernels().combine;
  loops.for_each_matrix(count / 2, [&](const auto& offsets, const auto& rows, const auto& columns) {
    const auto operand = [&](size_t index) {
      const Input& values = (task.*kOperands[index - 1]).values;
      const char* data = static_cast<const char*>(values.data) + offsets[index] * bytes_each(values.is_float);
      const bool is_repeated = columns.strides[index] == 0;
      return Operand{
          data, values.is_float, is_repeated, rows.strides[index], values.grid.scale, values.grid.zero_point};
    };
    combine({operand(1), operand(2), operand(3), rows.size, columns.size, offsets[0], rows.strides[0]},
            finish);
  });
}

void look_up_levels(const uint8_t* x, int64_t count, const uint8_t* table, uint8_t* y) {
  in_parallel(count, [=](Share share) {
    const Range own = share.of(count, kWidestVector);
    std::transform(x + own.begin, x + own.end, y + own.begin, [=](uint8_t level) { return table[level]; });
  });
}

}  // namespace turbo
