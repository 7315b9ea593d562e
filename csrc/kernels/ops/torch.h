// LibTorch's stable ABI, as it was in the first version that has all that we use.
#pragma once

#ifndef TORCH_TARGET_VERSION
#define TORCH_TARGET_VERSION 0x020B000000000000
#endif

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace turbo {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Registers an op for as long as this lives. By default it runs only if all its tensors are on the CPU.
class Op {
 public:
  using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);

  Op(const std::string& schema, Boxed kernel, const char* dispatch_key = "CPU")
      : definition_(Library::Kind::FRAGMENT, kNamespace, nullptr, __FILE__, __LINE__),
        implementation_(Library::Kind::IMPL, kNamespace, dispatch_key, __FILE__, __LINE__) {
    try {
      definition_.def(schema.c_str());
    } catch (const std::exception&) {
      // Another copy of the library was loaded first, and serves. To throw now would abort the process.
      return;
    }
    implementation_.impl(schema.substr(0, schema.find('(')).c_str(), kernel);
  }

 private:
  using Library = torch::stable::detail::StableLibrary;
  static constexpr const char* kNamespace = "jitquant_turbo";

  Library definition_;
  Library implementation_;
};

}  // namespace turbo
