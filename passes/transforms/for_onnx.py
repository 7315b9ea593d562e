"""Respells a reference graph in the ops that torch's ONNX exporter knows.

    dequantize(quantize_per_tensor(%x, s, z))      fake_quantize_per_tensor_affine(%x, s, z, 0, 255)
    dequantize(W8)                                 the same values, as a float constant

Rounding whose scale is found at run time is dropped, which leaves those ops with 8-bit weights only.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..bridge import signatures, types
from ..ir import Builder, Constant, Node, Value
from ..numerics import LEVELS
from ..program import Program
from .dead_code import remove_dead_code
from .freeze import fold_constants


def specialize(program: Program, ranks: Sequence[int | None]) -> None:
    """Use what holds in ONNX: inputs have these ranks, results are flat, and memory has no layout."""
    method = program.methods["forward"]
    known = {x: rank for x, rank in zip(method.body.parameters, ranks, strict=True) if rank is not None}
    for node in program.walk():
        if node.kind == "aten::dim" and node.inputs[0] in known:
            node.replace_with(Constant(known[node.inputs[0]]))
        elif node.kind == "aten::contiguous":
            node.replace_with(node.inputs[0])
        elif node.kind == "aten::view" and not node.overload:
            node.kind, node.signature = "aten::reshape", signatures.find("aten::reshape")
    parts = _parts(method.body.results[0])
    type_ = types.tuple_of([part.type for part in parts])
    method.body.end.set_inputs(Builder(method.body.end).node("prim::TupleConstruct", parts, [type_]).outputs)
    method.signature = replace(method.signature, returns=(replace(method.signature.returns[0], type=type_),))
    fold_constants(program)


def _parts(result: Value) -> list[Value]:
    """The items of nested containers, as far as nothing edits them after they are built."""
    node = result.made_by("prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct")
    if node is None or len(result.users) > 1:
        return [result]
    items = node.inputs[1::2] if node.kind == "prim::DictConstruct" else node.inputs
    return [part for item in items for part in _parts(item)]


def spell_out_reshapes(program: Program) -> bool:
    """Name every axis in ``flatten`` and ``unflatten``, as the exporter loses track of ranks.

    The ranks are those in the evidence. Only ``squeeze`` could make them depend on an input's sizes.
    """
    if any(node.kind == "aten::squeeze" for node in program.walk()):
        return False
    changed = False
    for node in program.walk():
        seen = program.evidence.runs.get(node.name)
        if node.kind in ("aten::flatten", "aten::unflatten") and seen and len(seen.ranks) == 1:
            if seen.input_shape and all(isinstance(value, Constant) for value in node.inputs[1:]):
                node.replace_with(_as_reshape(node, len(seen.input_shape)))
                changed = True
    return changed


def _as_reshape(node: Node, rank: int) -> Value:
    build, x = Builder(node), node.inputs[0]
    if node.kind == "aten::flatten":
        first, last, middle = node.const("start_dim") % rank, node.const("end_dim") % rank, [-1]
    else:
        first, last, middle = node.const("dim") % rank, node.const("dim") % rank, node.const("sizes")
    sizes = [build.op("aten::size.int", x, axis) for axis in range(rank)]
    return build.op("aten::reshape", x, [*sizes[:first], *middle, *sizes[last + 1 :]])


def use_fake_quantization(program: Program, activations: bool = True) -> bool:
    """Replace quantized tensors by rounded floats. Without ``activations``, only weights are rounded."""
    changed = False
    for node in program.walk():
        if node.kind == "aten::dequantize" and (rounded := _rounded(node, activations)) is not None:
            node.replace_with(rounded)
            changed = True
    return remove_dead_code(program) or changed


def quantized_weights(program: Program) -> list[torch.Tensor]:
    stored = (node.inputs[0] for node in program.walk() if node.kind == "aten::dequantize")
    return [value.data for value in stored if isinstance(value, Constant) and value.data.dtype == torch.qint8]


def _rounded(dequantize: Node, activations: bool) -> Value | None:
    levels = dequantize.inputs[0]
    if isinstance(levels, Constant):
        return Constant(levels.data.dequantize())
    if (quantize := levels.made_by("aten::quantize_per_tensor")) is None:
        return None
    x, scale, zero_point = quantize.inputs[:3]
    if not activations or not isinstance(scale, Constant):
        return x
    return Builder(dequantize).op("aten::fake_quantize_per_tensor_affine", x, scale, zero_point, 0, LEVELS)
