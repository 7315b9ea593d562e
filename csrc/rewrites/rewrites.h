// Rewrites of a lowered graph that gain speed. Correctness never rests on them.
// Each edits the graph in place and says whether it changed anything.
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

// Every node in program order, nested ones included.
std::vector<Node*> all_nodes(Block* block);

inline std::string_view name_of(const Node* node) {
  return node->kind().toQualString();
}

// The input that the node's schema calls `name`, or null.
Value* find_input(Node* node, const char* name);

// Alias analysis, plus the writes that torch's schemas leave out.
class Writes {
 public:
  explicit Writes(const std::shared_ptr<Graph>& graph);

  bool may_change(Value* value) const;

 private:
  torch::jit::AliasDb aliases_;
  std::vector<Value*> undeclared_;
};

} // namespace jitquant
