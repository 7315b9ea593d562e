// Gives an op the overload `exported`, which programs from torch.export call. Compilers such as Inductor
// trust a shape function for the sizes and strides of a result, so that overload leaves nothing to the data:
//
// - Its lists of integers are SymInt[], so they may hold free sizes.
// - It takes `weight_sizes` if it has packed weights, as a shape function cannot read the pack's header.
// - It takes `dim_order`, the axes of its first result from the outermost in memory to the innermost.
// - It never declines a call.
#pragma once

#include <optional>
#include <tuple>

#include "ops/torch.h"

namespace turbo {

constexpr int kNoPack = -1;

// The kernels of an op's two overloads.
struct Overloads {
  Op::Boxed plain;
  Op::Boxed exported;
  bool has_pack;
};

// Registers both overloads for the lifetime of this object. The schema is that of the plain one.
class ExportedOp {
 public:
  ExportedOp(const std::string& schema, const Overloads& kernels, const char* dispatch_key = "CPU");

 private:
  Op plain_;
  Op exported_;
};

// Runs a kernel on a stack that also holds the arguments of the exported overload, and enforces those.
void run_exported(Op::Boxed kernel, int pack_position, StableIValue* stack, uint64_t arguments,
                  uint64_t results);

// `kPackPosition` is the position of the argument `packed`.
template <Op::Boxed kKernel, int kPackPosition = kNoPack>
Overloads overloads() {
  const auto exported = [](StableIValue* stack, uint64_t arguments, uint64_t results) {
    run_exported(kKernel, kPackPosition, stack, arguments, results);
  };
  return {kKernel, exported, kPackPosition != kNoPack};
}

// A kernel that may decline, joined with a fallback that takes the same arguments and never does.
template <auto kKernel, auto kFallback>
struct WithFallback;

template <auto kKernel, class Result, class... Arguments, Result (*kFallback)(Arguments...)>
struct WithFallback<kKernel, kFallback> {
  static Result call(Arguments... arguments) {
    auto result = kKernel(arguments...);
    if constexpr (std::is_same_v<Result, Tensor>) {
      return result ? *std::move(result) : kFallback(arguments...);
    } else {
      auto& [first, second] = result;
      return first ? Result(*std::move(first), std::move(second)) : kFallback(arguments...);
    }
  }
};

template <auto kKernel, auto kFallback>
Overloads overloads_with_fallback() {
  constexpr auto kJoined = &WithFallback<kKernel, kFallback>::call;
  using torch::stable::detail::boxer;
  Overloads kernels = overloads<boxer<std::remove_pointer_t<decltype(kFallback)>, kJoined>::boxed_fn>();
  kernels.plain = TORCH_BOX(kKernel);
  return kernels;
}

}  // namespace turbo
