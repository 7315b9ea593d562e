"""Merges linear layers that share an input, such as an attention block's query, key and value.

The input is then quantized once, and one wide kernel runs in place of several narrow ones::

    %q = aten::linear(%x, Wq, bq)        %y = aten::linear(%x, cat(Wq, Wk), cat(bq, bk))
    %k = aten::linear(%x, Wk, bk)        %q = narrow(%y, -1, 0, n)
                                         %k = narrow(%y, -1, n, m)
"""

from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import replace

import torch

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...bridge import scratch_weights
from ...ir import Builder, Node, Role, Value, signatures
from ...ir.data import identity
from ...ops import kinds, table
from ...ops.traits import Trait
from ...program import Program
from ...quant.precision import Scheme
from ...quant.request import Request
from ...quant.statistics import result_key

_VIEWS = kinds.aten("view reshape transpose permute")


def merge_linears(program: Program, apart: Container[Node] = ()) -> bool:
    """Run linear layers that share an input and a request as one, except those that are to stay ``apart``."""
    aliases = Aliases(program)
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for node in program.walk():
        if node not in apart and (key := merging_key(node, program, aliases)):
            siblings[key].append(node)
    joined: dict[Hashable, torch.Tensor] = {}
    groups = [group for group in siblings.values() if len(group) > 1]
    for group in groups:
        merge(group, program, joined)
    return bool(groups)


def merging_key(node: Node, program: Program, aliases: Aliases) -> Hashable | None:
    """What is equal for layers that can be merged, or None for an op that cannot be."""
    request = program.requests.get(node.name)
    if request is None or not _can_merge(node, request) or aliases.is_written(node.inputs[0]):
        return None
    settings = request.precision, request.weight_format
    return node.inputs[0], node.block, node.const("weight").dtype, settings


def _can_merge(node: Node, request: Request) -> bool:
    op_def = table.lookup(node)
    if op_def is None or op_def.name != "linear" or request.from_qconfig or op_def.refusal(node):
        return False
    if (bias := node.const("bias")) is not None and bias.shape != node.const("weight").shape[:1]:
        return False
    # A static layer that feeds 8-bit ops needs an output range of its own.
    return request.scheme is Scheme.DYNAMIC or (
        request.scheme is Scheme.STATIC and _ends_in_float(node.output)
    )


def _ends_in_float(value: Value) -> bool:
    pending = [value]
    while pending:
        defined = [(user, op_def) for user in pending.pop().users if (op_def := table.lookup(user))]
        if any(op_def.name != "shape" for _, op_def in defined):
            return False
        pending += [user.outputs[0] for user, _ in defined]
    return True


def merge(
    group: list[Node], program: Program, joined: dict[Hashable, torch.Tensor], as_views: bool = False
) -> None:
    """Run the layers as one, in the place of the first. ``joined`` keeps the weights that were made."""
    first, weights = group[0], [node.const("weight") for node in group]
    biases = [
        w.new_zeros(len(w)) if (b := node.const("bias")) is None else b
        for node, w in zip(group, weights, strict=True)
    ]
    if identity(weights) not in joined:
        joined[identity(weights)] = scratch_weights.joined(weights)
    bias = torch.cat(biases) if any(node.const("bias") is not None for node in group) else None
    merged = Builder(first).invoke("aten::linear", first.inputs[0], joined[identity(weights)], bias)
    merged.inherit(first)
    if shapes := program.statistics.shapes.get(first.name):
        wide = replace(shapes, shape=(*shapes.shape[:-1], sum(map(len, weights))))
        program.statistics = program.statistics.updated(shapes={first.name: wide})
    program.ranges.pop(result_key(first.name), None)
    start = 0
    for node, weight in zip(group, weights, strict=True):
        build = Builder(node)
        part = build.invoke("aten::narrow", merged.output, -1, start, len(weight))
        if not (as_views or _takes_any_strides(node.output)):
            part = build.invoke("aten::contiguous", part.output)
        if node is not first:
            part.inherit(node)
            part.role, part.serves = Role.MERGED, merged.name
            del program.requests[node.name]
        node.replace_with(part.output)
        start += len(weight)


def _takes_any_strides(value: Value) -> bool:
    """Whether only matmuls read the value, through views. Those become reshapes."""
    pending, views = [value], []
    while pending:
        for user in effects.data_users(pending.pop()):
            if user.kind in _VIEWS and user.overload != "dtype":
                views.append(user)
                pending.append(user.output)
            elif not table.has(user, Trait.MATMUL):
                return False
    for view in views:
        if view.kind == "aten::view":
            view.kind, view.signature = "aten::reshape", signatures.find("aten::reshape")
    return True
