"""Rewrites the convolutions of a squeeze-and-excite block, which see a single pixel, as linear layers.

At that size a convolution's set-up takes several times as long as its arithmetic::

    %p = aten::adaptive_avg_pool2d(%x, [1, 1])
    %y = aten::conv2d(%p, W, b, ...)          %y = unflatten(aten::linear(flatten(%p, -3), W, b))
"""

from dataclasses import replace

from torch import Tensor

from ..ir import Builder, Node, Value
from ..ops import table
from ..ops.traits import Trait
from ..program import Program


def linearize_pooled_convolutions(program: Program) -> bool:
    """Turn 1x1 convolutions of globally pooled images into linear layers."""
    pooled = [
        node
        for node in program.walk()
        if (request := program.requests.get(node.name)) and not request.literal
        if _is_pointwise(node) and pooled_from(node.inputs[0]) is not None
    ]
    flat: dict[int, Tensor] = {}
    for conv in pooled:
        build, weight = Builder(conv), conv.const("weight")
        rows = build.op("aten::flatten.using_ints", conv.inputs[0], -3)
        linear = build.invoke(
            "aten::linear", rows, flat.setdefault(id(weight), weight.flatten(1)), conv.arg("bias")
        )
        linear.inherit(conv)
        linear.rank = None
        conv.replace_with(build.op("aten::unflatten.int", linear.output, -1, [len(weight), 1, 1]))
        if (run := program.evidence.runs.get(linear.name)) is not None:
            ranks = range(run.ranks.start - 2, run.ranks.stop - 2)
            program.evidence.runs[linear.name] = replace(
                run, ranks=ranks, shape=run.shape[:-2], input_shape=run.input_shape[:-2]
            )
    return bool(pooled)


def _is_pointwise(node: Node) -> bool:
    entry = table.lookup(node)
    if node.kind != "aten::conv2d" or entry is None or entry.refusal(node):
        return False
    return (
        node.const("weight").shape[2:] == (1, 1)
        and node.const("groups") == 1
        and not any(node.const("padding"))
    )


def pooled_from(value: Value) -> Value | None:
    """The image whose global average this 1x1 image is computed from."""
    while True:
        node = value.node
        if node.kind == "aten::adaptive_avg_pool2d":
            return node.inputs[0] if node.const("output_size") == [1, 1] else None
        if node.kind == "aten::mean" and node.overload == "dim":
            is_global = node.const("dim") in ([2, 3], [-2, -1], [-1, -2]) and node.const("keepdim") is True
            return node.inputs[0] if is_global else None
        if keeps_shape(node) or _is_pointwise(node):
            value = node.inputs[0]
        elif (image := _linearized_input(node)) is not None:
            value = image
        else:
            return None


def keeps_shape(node: Node) -> bool:
    """Whether the op is an activation. A clamp between tensors is not, as it broadcasts."""
    return table.has(node, Trait.ACTIVATION) and node.overload != "Tensor"


def _linearized_input(node: Node) -> Value | None:
    """The p of ``unflatten(linear(flatten(p, -3)))``, if that gives a 1x1 image."""
    linear = node.inputs[0].made_by("aten::linear") if node.kind == "aten::unflatten" else None
    rows = linear.inputs[0].made_by("aten::flatten") if linear else None
    if rows is None or (rows.const("start_dim"), rows.const("end_dim"), node.const("dim")) != (-3, -1, -1):
        return None
    sizes = node.const("sizes")
    return rows.inputs[0] if sizes is not ... and sizes[1:] == [1, 1] else None
