// %f = dequantize(%q)
// %r = quantize_per_tensor(%f, s, z, t)   becomes %q, if that has the qparams s, z and t.

#include "rewrites.h"

#include <torch/csrc/jit/ir/constants.h>

#include <optional>
#include <unordered_set>

namespace jitquant {
namespace {

struct QParams {
  double scale;
  int64_t zero_point;
  int64_t dtype;

  bool operator==(const QParams&) const = default;
};

std::optional<QParams> constant_qparams(Value* scale, Value* zero_point, std::optional<int64_t> dtype) {
  const auto s = scale ? torch::jit::toIValue(scale) : std::nullopt;
  const auto z = zero_point ? torch::jit::toIValue(zero_point) : std::nullopt;
  if (!s || !z || !dtype || !s->isDouble() || !z->isInt()) {
    return std::nullopt;
  }
  return QParams{s->toDouble(), z->toInt(), *dtype};
}

std::optional<QParams> requested_by(Node* quantize) {
  Value* dtype = find_input(quantize, "dtype");
  return constant_qparams(
      find_input(quantize, "scale"),
      find_input(quantize, "zero_point"),
      dtype ? torch::jit::constant_as<int64_t>(dtype) : std::nullopt);
}

bool keeps_qparams(const Node* node) {
  static const std::unordered_set<std::string_view> kinds = {
      "aten::relu",      "aten::max_pool1d", "aten::max_pool2d",  "aten::flatten",
      "aten::reshape",   "aten::view",       "aten::permute",     "aten::transpose",
      "aten::squeeze",   "aten::unsqueeze",  "aten::contiguous",  "aten::slice",
      "aten::avg_pool2d", "aten::adaptive_avg_pool2d"};
  return kinds.contains(name_of(node));
}

// These kernels always return quint8. The others return the dtype of their first operand.
bool always_gives_quint8(const Node* node) {
  return name_of(node).starts_with("quantized::linear") || name_of(node).starts_with("quantized::conv");
}

std::optional<QParams> qparams_of(Value* tensor) {
  Node* node = tensor->node();
  if (name_of(node) == "aten::quantize_per_tensor") {
    return requested_by(node);
  }
  if (keeps_qparams(node)) {
    return qparams_of(node->input(0));
  }
  if (!name_of(node).starts_with("quantized::") || node->inputs().empty()) {
    return std::nullopt;
  }
  std::optional<int64_t> dtype = static_cast<int64_t>(c10::kQUInt8);
  if (!always_gives_quint8(node)) {
    const auto operand = qparams_of(node->input(0));
    dtype = operand ? std::optional(operand->dtype) : std::nullopt;
  }
  static constexpr std::pair<const char*, const char*> spellings[] = {
      {"output_scale", "output_zero_point"}, {"Y_scale_i", "Y_zero_point_i"}, {"scale", "zero_point"}};
  for (const auto& [scale, zero_point] : spellings) {
    if (find_input(node, zero_point)) {
      return constant_qparams(find_input(node, scale), find_input(node, zero_point), dtype);
    }
  }
  return std::nullopt;
}

// Quantizing also makes a tensor dense, which a later view may rely on.
bool feeds_view(Value* value) {
  return std::ranges::any_of(value->uses(), [](const torch::jit::Use& use) {
    return name_of(use.user) == "aten::view" || (keeps_qparams(use.user) && feeds_view(use.user->output()));
  });
}

} // namespace

bool cancel_requantization(const std::shared_ptr<Graph>& graph) {
  std::vector<Node*> candidates;
  for (Node* node : all_nodes(graph->block())) {
    if (name_of(node) == "aten::quantize_per_tensor" && name_of(node->input(0)->node()) == "aten::dequantize") {
      const auto wanted = requested_by(node);
      if (wanted && wanted == qparams_of(node->input(0)->node()->input()) && !feeds_view(node->output())) {
        candidates.push_back(node);
      }
    }
  }
  if (candidates.empty()) {
    return false;
  }
  const Writes writes(graph);
  std::erase_if(candidates, [&](Node* quantize) {
    Value* floats = quantize->input(0);
    return writes.may_change(floats->node()->input()) || writes.may_change(floats) ||
        writes.may_change(quantize->output());
  });
  for (Node* quantize : candidates) {
    Node* dequantize = quantize->input(0)->node();
    quantize->output()->replaceAllUsesWith(dequantize->input());
    quantize->destroy();
    if (!dequantize->hasUses()) {
      dequantize->destroy();
    }
  }
  return !candidates.empty();
}

} // namespace jitquant
