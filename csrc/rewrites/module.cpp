#include "rewrites.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace {

// Lifts a rewrite of one graph to all of a module's methods.
template <bool (*Rewrite)(const std::shared_ptr<jitquant::Graph>&)>
bool for_each_method(const jitquant::Methods& methods) {
  bool changed = false;
  for (const auto& graph : methods) {
    changed |= Rewrite(graph);
  }
  return changed;
}

} // namespace

PYBIND11_MODULE(jitquant_rewrites, module) {
  module.def("cancel_requantization", &for_each_method<jitquant::cancel_requantization>);
  module.def("remove_copies", &for_each_method<jitquant::remove_copies>);
  module.def("fuse_relu", &jitquant::fuse_relu);
}
