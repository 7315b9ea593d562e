// Rewrites that make a lowered graph faster. A graph is correct with or without them.
// Each edits the graph in place and returns whether it changed anything.
#pragma once

#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/ir/ir.h>

#include <algorithm>
#include <memory>
#include <string_view>
#include <vector>

namespace jitquant {

using torch::jit::Block;
using torch::jit::Graph;
using torch::jit::Node;
using torch::jit::Value;

using Methods = std::vector<std::shared_ptr<Graph>>;

bool cancel_requantization(const std::shared_ptr<Graph>& graph);
bool fuse_relu(const Methods& methods);
bool remove_copies(const std::shared_ptr<Graph>& graph);

// Returns every node in program order, including those in nested blocks.
std::vector<Node*> all_nodes(Block* block);

inline std::string_view name_of(const Node* node) {
  return node->kind().toQualString();
}

// Returns the input that the node's schema calls `name`, or null.
Value* find_input(Node* node, const char* name);

// Torch's alias analysis, extended with the in-place writes that its schemas do not declare.
class Writes {
 public:
  explicit Writes(const std::shared_ptr<Graph>& graph);

  bool may_change(Value* value) const;

 private:
  torch::jit::AliasDb aliases_;
  std::vector<Value*> undeclared_;
};

} // namespace jitquant
