"""Respells ops so that ExecuTorch's partitioner gives them to XNNPACK, at the precision that was planned.

ExecuTorch first decomposes a program into its edge dialect. Only there is it known which ops are neighbours.
It reads ``dequantize -> op -> quantize`` as one 8-bit op, whether or not XNNPACK takes those qparams.
"""

from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils._pytree import tree_leaves

from ..passes.pt2.write import graph_modules
from ..passes.targets.xnnpack import can_rescale

_ARITHMETIC = (torch.ops.aten.add, torch.ops.aten.sub, torch.ops.aten.mul, torch.ops.aten.div)
_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_RESCALING = {"aten.add.Tensor": "add", "aten.sub.Tensor": "add", "aten.mul.Tensor": "mul"}
# In 8 bits these keep their operands' qparams.
_COPYING = ("cat", "max_pool2d", "view_copy", "permute_copy", "slice_copy", "unsqueeze_copy")


def use_float_operands(exported: ExportedProgram) -> None:
    """XNNPACK's arithmetic takes only tensors, and ExecuTorch would cast an integer at every run."""
    for module in graph_modules(exported):
        for node in module.graph.nodes:
            packet: Any = getattr(node.target, "overloadpacket", None)
            if packet in _ARITHMETIC and node.target in (packet.Scalar, packet.Tensor):
                x, number, *rest = node.args
                is_float = isinstance(x, Node) and getattr(x.meta.get("val"), "dtype", None) == torch.float32
                if is_float and isinstance(number, int | float) and not rest:
                    node.target, node.args = packet.Tensor, (x, float(number))
        module.recompile()


def respell_edge_ops(module: GraphModule, aten: Any) -> PassResult:
    """``aten`` is the namespace of the edge dialect's ops."""
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            _respell(inner, aten)
    return PassResult(module, True)


def _respell(module: GraphModule, aten: Any) -> None:
    for node in list(module.graph.nodes):
        if node.target == aten.mean.dim and _is_flat_global_average(node):
            _average_then_flatten(node, aten)
        if node.target == aten.view_copy.default:
            _infer_size(node)
        if node.target == aten.expand_copy.default and _changes_nothing(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
    module.graph.eliminate_dead_code()
    for node in list(module.graph.nodes):
        if _name(node) == _DEQUANTIZE:
            _give_each_user_its_own(node)
        elif _name(node) == _QUANTIZE and _must_stay_apart(node):
            # ExecuTorch removes a copy, but only once it has partitioned the graph.
            _pass_operand_through(node, aten.clone.default)
        elif _would_mislead(node):
            # This changes no finite value, and is not removed.
            _pass_operand_through(node, aten.clamp.default, torch.finfo(torch.float32).min)
    module.recompile()


def _is_flat_global_average(mean: Node) -> bool:
    image, result, axes = mean.all_input_nodes[0].meta["val"], mean.meta["val"], mean.args[1]
    if image.dim() != 4 or result.dim() != 2 or not isinstance(result.shape[1], int):
        return False
    return {axis % 4 for axis in cast(list[int], axes or [])} == {2, 3}


def _average_then_flatten(mean: Node, aten: Any) -> None:
    with mean.graph.inserting_before(mean):
        pooled = mean.graph.call_function(aten.mean.dim, (*mean.args[:2], True), dict(mean.kwargs))
    flat = mean.meta["val"]
    pooled.meta = mean.meta | {"val": flat[..., None, None]}
    mean.target, mean.args, mean.kwargs = aten.view_copy.default, (pooled, [-1, flat.shape[1]]), {}


def _infer_size(view: Node) -> None:
    """XNNPACK takes no size that is computed at run time, but it can infer one."""
    sizes = [size if isinstance(size, int) else -1 for size in view.meta["val"].shape]
    if sizes.count(-1) <= 1 and 0 not in sizes:
        view.update_arg(1, sizes)


def _changes_nothing(expand: Node) -> bool:
    """A batched matmul is decomposed with such expansions, each of which would end a partition."""
    # Sizes are compared as text, as comparing symbols would constrain them.
    before, after = (list(map(str, node.meta["val"].shape)) for node in (expand.all_input_nodes[0], expand))
    return before == after and all(user.op != "output" for user in expand.users)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _give_each_user_its_own(dequantize: Node) -> None:
    """The partitioner marks a dequantize as a part of an 8-bit op, which must not affect its other users."""
    for user in list(dequantize.users)[1:]:
        with user.graph.inserting_before(user):
            user.replace_input_with(dequantize, user.graph.node_copy(dequantize))


def _must_stay_apart(quantize: Node) -> bool:
    """Whether the op before a quantize would pass for an 8-bit one that XNNPACK cannot run."""
    node = quantize.all_input_nodes[0]
    if _name(node) == "aten.relu.default" and _name(node.all_input_nodes[0]) in _RESCALING:
        node = node.all_input_nodes[0]
    operands: list[Any] = [x for x in tree_leaves(node.args) if isinstance(x, Node)]
    if not operands or any(_name(x) != _DEQUANTIZE for x in operands):
        return False
    if name := _RESCALING.get(_name(node)):
        return not can_rescale(name, [x.args[1] for x in operands], cast(float, quantize.args[1]))
    return _name(node).split(".")[1] in _COPYING and any(x.args[1:3] != quantize.args[1:3] for x in operands)


def _would_mislead(node: Node) -> bool:
    """Whether a float padding or 1D convolution adjoins a conversion, and so would pass for an 8-bit op."""
    if _name(node) == _QUANTIZE:
        return _is_float_conv1d(_source(node, "clone", "relu", "hardtanh"))
    is_pad = _name(node) == "aten.constant_pad_nd.default" and _QUANTIZE not in map(_name, node.users)
    return (is_pad or _is_float_conv1d(node)) and _name(_source(node, "clone")) == _DEQUANTIZE


def _is_float_conv1d(node: Node) -> bool:
    if _name(node) != "aten.convolution.default":
        return False
    weight = cast(Node, node.args[1])
    return weight.op == "placeholder" and weight.meta["val"].dim() == 3


def _source(node: Node, *skipped: str) -> Node:
    """The op before this one, apart from those that ExecuTorch will fuse or remove."""
    source = node.all_input_nodes[0]
    return _source(source, *skipped) if any(word in _name(source) for word in skipped) else source


def _pass_operand_through(node: Node, op: Any, *settings: float) -> None:
    operand = node.all_input_nodes[0]
    with node.graph.inserting_before(node):
        same = node.graph.call_function(op, (operand, *settings))
    same.meta = dict(operand.meta)
    node.replace_input_with(operand, same)
