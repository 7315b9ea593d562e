"""Rewrites a reference graph in the ops that torch's ONNX exporter knows.

    dequantize(quantize_per_tensor(%x, s, z))      fake_quantize_per_tensor_affine(%x, s, z, 0, 255)
    dequantize(W8)                                 the same values, as a float constant

Linear layers keep their dynamic quantization: see ``dynamic_layers``. Other dynamic ops lose it,
which leaves them with 8-bit weights only.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..analysis import effects
from ..ir import Builder, Constant, Node, Value, signatures, types
from ..measure.tensor_types import ASK_FOR_A_DTYPE, NEED_A_RANK, Trial, constant_answers, varying_values
from ..program import Program
from ..quant.qparams import QMAX
from ..simplify.dead_code import remove_dead_code
from ..simplify.freeze import fold_constants
from .dynamic_layers import dynamic_layers, remove_dynamic_quantization

_ALWAYS = {
    "prim::is_nested": False,
    "prim::requires_grad": False,
    "prim::device": torch.device("cpu"),
    "aten::is_grad_enabled": False,
    "aten::is_autocast_enabled": False,
}


def specialize(program: Program, trial: Trial) -> None:
    """Fold what is constant in ONNX. That removes branches for other cases, which the exporter cannot take.

    Tensors have the ranks and dtypes that ``trial`` gives them, results are flat, and memory has no layout.
    """
    # Folding makes new queries out of old ones, so those are tried in their turn.
    answers = constant_answers(program, trial)
    while _fold_special_cases(program, answers):
        answers = constant_answers(program, trial)
    _make_axes_explicit(program, answers)
    method = program.methods["forward"]
    parts = _parts(method.body.results[0])
    type_ = types.tuple_of([part.type for part in parts])
    method.body.end.set_inputs(Builder(method.body.end).node("prim::TupleConstruct", parts, [type_]).outputs)
    method.signature = replace(method.signature, returns=(replace(method.signature.returns[0], type=type_),))
    fold_constants(program)


def _fold_special_cases(program: Program, answers: Mapping[Node, int]) -> bool:
    changed = False
    # Counting visits every node, where any() would stop at the first that changes.
    while sum(map(_specialize, program.walk())) or _answer_queries(program, answers):
        fold_constants(program)
        changed = True
    return changed


def _answer_queries(program: Program, answers: Mapping[Node, int]) -> bool:
    """Replace queries of types by their answers. Gives whether there were any."""
    varying = varying_values(program)
    queries = [node for node in program.walk() if node in answers and node.kind not in NEED_A_RANK]
    answered = [node for node in queries if node.kind in ASK_FOR_A_DTYPE or varying.isdisjoint(node.inputs)]
    for node in answered:
        node.replace_with(Constant(bool(answers[node]) if node.output.type == types.BOOL else answers[node]))
    return bool(answered)


def _specialize(node: Node) -> bool:
    """Whether the node was rewritten."""
    if node.kind == "aten::contiguous" and not _is_written(node.output):
        node.replace_with(node.inputs[0])
    elif node.kind == "aten::view" and not node.overload:
        node.kind, node.signature = "aten::reshape", signatures.find("aten::reshape")
    elif node.kind == "aten::squeeze" and node.overload == "dim" and _undoes_unsqueeze(node):
        node.replace_with(Builder(node).op("aten::select.int", *node.inputs, 0))
    elif node.kind == "aten::_nested_tensor_from_mask_left_aligned":
        node.replace_with(Builder(node).inline(_is_left_aligned, node.arg("mask")))
    else:
        return _fold_for_inference(node)
    return True


def fold_for_inference(program: Program) -> None:
    """Remove the questions about autograd and devices, and the branches that give text or None."""
    while sum(map(_fold_for_inference, program.walk())):
        fold_constants(program)


def _fold_for_inference(node: Node) -> bool:
    if node.kind in _ALWAYS:
        node.replace_with(Constant(_ALWAYS[node.kind]))
    elif node.kind == "aten::len" and node.inputs[0].type == types.STR and node.inputs[0].made_by("prim::If"):
        node.replace_with(_length_in_each_branch(node.inputs[0]))
    else:
        return node.kind == "prim::If" and _narrow_optionals(node)
    return True


def _is_written(value: Value) -> bool:
    return any(value in effects.written_inputs(user) for user in value.users)


def _undoes_unsqueeze(squeeze: Node) -> bool:
    """Whether the axis surely goes. The exporter would branch on its length, and lose the rank."""
    x, axis = squeeze.inputs[0], squeeze.const("dim")
    while node := x.made_by("aten::quantize_per_tensor", "aten::dequantize", "aten::transpose"):
        if node.kind == "aten::transpose":
            first, second = node.const("dim0"), node.const("dim1")
            axis = {first: second, second: first}.get(axis) if isinstance(axis, int) else None
        x = node.inputs[0]
    unsqueeze = x.made_by("aten::unsqueeze")
    return unsqueeze is not None and isinstance(axis, int) and axis == unsqueeze.const("dim")


def left_aligned(present: Tensor) -> Tensor:
    counted = present.float()
    return torch.relu(counted[:, 1:] - counted[:, :-1]).sum() == 0


def _is_left_aligned(present: Tensor) -> bool:
    return bool(left_aligned(present))


def _length_in_each_branch(text: Value) -> Value:
    """No exported graph has strings, and torch's attention layers test whether one is empty."""
    branch = text.node
    index = branch.outputs.index(text)
    for block in branch.blocks:
        block.end.set_inputs([*block.results, Builder(block.end).op("aten::len.str", block.results[index])])
    branch.outputs.append(Value(types.INT, branch))
    return branch.outputs[-1]


def _narrow_optionals(branch: Node) -> bool:
    """Type as a tensor each optional result that is one either way, so that tests for None fold."""
    narrowed = [
        output
        for output, *results in zip(branch.outputs, *(block.results for block in branch.blocks), strict=True)
        if not output.is_tensor and all(result.is_tensor for result in results)
    ]
    for output in narrowed:
        output.type = types.TENSOR
    return bool(narrowed)


def _parts(result: Value) -> list[Value]:
    """The items of nested containers, as far as nothing edits them after they are built."""
    node = result.made_by("prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct")
    if node is None or len(result.users) > 1:
        return [result]
    items = node.inputs[1::2] if node.kind == "prim::DictConstruct" else node.inputs
    return [part for item in items for part in _parts(item)]


def _make_axes_explicit(program: Program, ranks: Mapping[Node, int]) -> None:
    """Name every axis in the ops of ``NEED_A_RANK``, as the exporter loses track of ranks.

    After a ``squeeze`` a rank may depend on an input's sizes. A reshape would then go wrong unnoticed,
    where a permutation raises.
    """
    squeezes = any(node.kind == "aten::squeeze" for node in program.walk())
    for node in program.walk():
        has_fixed_axes = all(isinstance(value, Constant) for value in node.inputs[1:])
        if node.kind in NEED_A_RANK and ranks.get(node) and has_fixed_axes:
            if node.kind == "aten::transpose":
                node.replace_with(_as_permutation(node, ranks[node]))
            elif not squeezes:
                node.replace_with(_as_reshape(node, ranks[node]))


def _as_permutation(transpose: Node, rank: int) -> Value:
    order, first, second = list(range(rank)), transpose.const("dim0"), transpose.const("dim1")
    order[first], order[second] = order[second], order[first]
    return Builder(transpose).op("aten::permute", transpose.inputs[0], order)


def _as_reshape(node: Node, rank: int) -> Value:
    build, x = Builder(node), node.inputs[0]
    if node.kind == "aten::flatten":
        first, last, middle = node.const("start_dim") % rank, node.const("end_dim") % rank, [-1]
    else:
        first, last, middle = node.const("dim") % rank, node.const("dim") % rank, node.const("sizes")
    sizes = [build.op("aten::size.int", x, axis) for axis in range(rank)]
    return build.op("aten::reshape", x, [*sizes[:first], *middle, *sizes[last + 1 :]])


def use_fake_quantization(program: Program, activations: bool) -> None:
    """Replace quantized tensors by fake-quantized floats. Without ``activations``, only weights are."""
    if not activations:
        remove_dynamic_quantization(program)
    kept = {layer.node.inputs[0].node for layer in dynamic_layers(program)}
    for node in program.walk():
        if node.kind == "aten::dequantize" and node not in kept and (fake := _as_floats(node, activations)):
            node.replace_with(fake)
    remove_dead_code(program)


def quantized_weights(program: Program) -> list[torch.Tensor]:
    stored = (node.inputs[0] for node in program.walk() if node.kind == "aten::dequantize")
    weights = [value.data for value in stored if isinstance(value, Constant)]
    return [weight for weight in weights if weight.dtype in (torch.qint8, torch.quint8)]


def _as_floats(dequantize: Node, activations: bool) -> Value | None:
    quantized = dequantize.inputs[0]
    if isinstance(quantized, Constant):
        return Constant(quantized.data.dequantize())
    if (quantize := quantized.made_by("aten::quantize_per_tensor")) is None:
        return None
    x, scale, zero_point = quantize.inputs[:3]
    if not activations or not isinstance(scale, Constant):
        return x
    return Builder(dequantize).op("aten::fake_quantize_per_tensor_affine", x, scale, zero_point, 0, QMAX)
