// Includes LibTorch's stable ABI, at the oldest version that has everything that the library uses.
#pragma once

#ifndef TORCH_TARGET_VERSION
#define TORCH_TARGET_VERSION 0x020B000000000000
#endif

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <memory>
#include <string>

namespace turbo {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// An op with this dispatch key is called for tensors on any device.
constexpr const char* kAnyDevice = "CompositeExplicitAutograd";

// Calls an op through torch's dispatcher, with every argument of its schema. The op must return only tensors.
template <size_t kResults = 1, class... Arguments>
auto call_op(const char* name, const char* overload, const Arguments&... arguments) {
  using torch::stable::detail::to;
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION));
  if constexpr (kResults == 1) {
    return to<Tensor>(stack[0]);
  } else {
    static_assert(kResults == 2);
    return std::pair(to<Tensor>(stack[0]), to<Tensor>(stack[1]));
  }
}

// Registers an op for the lifetime of this object. By default the op runs only if all its tensors are on the
// CPU.
class Op {
 public:
  using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);

  Op(const std::string& schema, Boxed kernel, const char* dispatch_key = "CPU")
      : implementation_(Library::Kind::IMPL, kNamespace, dispatch_key, __FILE__, __LINE__) {
    // This calls the C API, because its C++ wrapper throws and prints if another copy of the library has
    // already registered the op.
    TorchLibraryHandle fragment = nullptr;
    aoti_torch_library_init_fragment(kNamespace, __FILE__, __LINE__, &fragment);
    definition_.reset(fragment);
    if (aoti_torch_library_def(fragment, schema.c_str()) == AOTI_TORCH_SUCCESS) {
      implementation_.impl(schema.substr(0, schema.find('(')).c_str(), kernel);
    }
  }

 private:
  using Library = torch::stable::detail::StableLibrary;
  static constexpr const char* kNamespace = "jitquant_turbo";

  std::unique_ptr<TorchLibraryOpaque, decltype(&aoti_torch_delete_library_object)> definition_{
      nullptr, aoti_torch_delete_library_object};
  Library implementation_;
};

}  // namespace turbo
