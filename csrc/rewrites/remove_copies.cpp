// %c = aten::clone(%x)                   becomes %x, if neither is written and %c is only read.
// %d = contiguous(contiguous(%x))        becomes the inner one.

#include "rewrites.h"

#include <torch/csrc/jit/ir/constants.h>

#include <unordered_set>

namespace jitquant {
namespace {

// These ops give the same result for a tensor and its clone, whose strides and storage may differ.
bool only_reads_values(const torch::jit::Use& use) {
  static const std::unordered_set<std::string_view> readers = {
      "aten::quantize_per_tensor", "aten::dequantize", "aten::linear", "aten::conv1d", "aten::conv2d",
      "aten::conv3d", "aten::matmul", "aten::add", "aten::sub", "aten::mul", "aten::div", "aten::relu",
      "aten::sigmoid", "aten::tanh", "aten::softmax", "aten::layer_norm", "aten::size", "aten::dim"};
  const auto* schema = use.user->maybeSchema();
  const auto name = name_of(use.user);
  return schema && !schema->is_mutable() && (readers.contains(name) || name.starts_with("quantized::"));
}

bool is_plain_clone(Node* node) {
  return name_of(node) == "aten::clone" && node->inputs().size() == 2 && node->input(1)->mustBeNone() &&
      std::ranges::all_of(node->output()->uses(), only_reads_values);
}

bool repeats_contiguous(Node* node) {
  if (name_of(node) != "aten::contiguous" || name_of(node->input(0)->node()) != "aten::contiguous") {
    return false;
  }
  const auto format = torch::jit::constant_as<int64_t>(node->input(1));
  return format && format == torch::jit::constant_as<int64_t>(node->input(0)->node()->input(1));
}

} // namespace

bool remove_copies(const std::shared_ptr<Graph>& graph) {
  auto copies = all_nodes(graph->block());
  std::erase_if(copies, [](Node* node) { return !is_plain_clone(node) && !repeats_contiguous(node); });
  if (copies.empty()) {
    return false;
  }
  const Writes writes(graph);
  std::erase_if(copies, [&](Node* copy) {
    return writes.may_change(copy->input(0)) || writes.may_change(copy->output());
  });
  for (Node* copy : copies) {
    copy->output()->replaceAllUsesWith(copy->input(0));
    copy->destroy();
  }
  return !copies.empty();
}

} // namespace jitquant
