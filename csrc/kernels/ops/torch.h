// LibTorch's stable ABI, as it was in the first version that has all that we use.
#pragma once

#ifndef TORCH_TARGET_VERSION
#define TORCH_TARGET_VERSION 0x020B000000000000
#endif

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <string>

namespace turbo {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Registers an op for as long as this lives. By default it runs only if all its tensors are on the CPU.
class Op {
 public:
  using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);

  Op(const std::string& schema, Boxed kernel, const char* dispatch_key = "CPU")
      : implementation_(Library::Kind::IMPL, kNamespace, dispatch_key, __FILE__, __LINE__) {
    // The C calls, as their wrapper would throw and print where another copy of the library already serves.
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
