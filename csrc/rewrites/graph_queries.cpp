#include "rewrites.h"

namespace jitquant {

std::vector<Node*> all_nodes(Block* block) {
  std::vector<Node*> nodes;
  for (Node* node : block->nodes()) {
    nodes.push_back(node);
    for (Block* inner : node->blocks()) {
      std::ranges::copy(all_nodes(inner), std::back_inserter(nodes));
    }
  }
  return nodes;
}

Value* find_input(Node* node, const char* name) {
  const auto* schema = node->maybeSchema();
  const auto index = schema ? schema->argumentIndexWithName(name) : std::nullopt;
  return index ? node->input(*index) : nullptr;
}

Writes::Writes(const std::shared_ptr<Graph>& graph) : aliases_(graph) {
  for (Node* node : all_nodes(graph->block())) {
    if (name_of(node).starts_with("quantized::conv2d_add")) {
      undeclared_.push_back(find_input(node, "qaccum"));
    }
    // Batch and instance norms may update their statistics.
    for (const char* statistic : {"running_mean", "running_var"}) {
      if (Value* value = find_input(node, statistic)) {
        undeclared_.push_back(value);
      }
    }
  }
}

bool Writes::may_change(Value* value) const {
  return aliases_.hasWriters(value) || aliases_.mayContainAlias(value, undeclared_);
}

} // namespace jitquant
