// %y = quantized::conv2d(%x, %w, s, z)
// %r = aten::relu(%y)                    becomes %r = quantized::conv2d_relu(%x, %w, s, z)

#include "rewrites.h"

#include <string>
#include <unordered_map>

namespace jitquant {
namespace {

const char* fused_form(const Node* node) {
  static const std::unordered_map<std::string_view, const char*> forms = {
      {"quantized::conv1d", "quantized::conv1d_relu"},
      {"quantized::conv2d", "quantized::conv2d_relu"},
      {"quantized::conv3d", "quantized::conv3d_relu"},
      {"quantized::linear", "quantized::linear_relu"},
      {"quantized::linear_dynamic", "quantized::linear_relu_dynamic"},
      {"quantized::linear_dynamic_fp16", "quantized::linear_relu_dynamic_fp16"},
      {"quantized::add", "quantized::add_relu"},
      {"quantized::mul", "quantized::mul_relu"},
      {"quantized::batch_norm", "quantized::batch_norm_relu"},
      {"quantized::batch_norm2d", "quantized::batch_norm2d_relu"},
      {"quantized::batch_norm3d", "quantized::batch_norm3d_relu"}};
  const auto found = forms.find(name_of(node));
  return found == forms.end() || node->schema().is_mutable() ? nullptr : found->second;
}

// Returns the attribute path that a packed weight is read from, or "" if it is computed.
std::string attribute_path(Value* value) {
  Node* node = value->node();
  return node->kind() == c10::prim::GetAttr ? attribute_path(node->input()) + "." + node->s(c10::attr::name) : "";
}

Value* packed_weight(Node* node) {
  const bool takes_one = name_of(node).starts_with("quantized::") && node->inputs().size() > 1 &&
      node->input(1)->type()->kind() == c10::TypeKind::ClassType;
  return takes_one ? node->input(1) : nullptr;
}

} // namespace

bool fuse_relu(const Methods& methods) {
  // A packed weight caches its first kernel, so it cannot serve both an op and its fused form.
  std::unordered_map<std::string, int> uses;
  std::vector<Node*> relus;
  for (const auto& method : methods) {
    for (Node* node : all_nodes(method->block())) {
      if (name_of(node) == "aten::relu" || name_of(node) == "aten::relu_") {
        relus.push_back(node);
      }
      if (Value* weight = packed_weight(node)) {
        ++uses[attribute_path(weight)];
      }
    }
  }

  bool changed = false;
  for (Node* relu : relus) {
    Node* op = relu->input()->node();
    const char* form = fused_form(op);
    if (!form || relu->input()->uses().size() != 1 || op->owningBlock() != relu->owningBlock()) {
      continue;
    }
    if (Value* weight = packed_weight(op); weight && uses[attribute_path(weight)] > 1) {
      continue;
    }
    Node* fused = op->owningGraph()->create(c10::Symbol::fromQualString(form), op->inputs())->insertAfter(op);
    relu->output()->replaceAllUsesWith(fused->output());
    relu->destroy();
    op->destroy();
    changed = true;
  }
  return changed;
}

} // namespace jitquant
