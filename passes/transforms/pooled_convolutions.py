"""Rewrites the convolutions of a squeeze-and-excite block, which see a single pixel, as linear layers.

At that size a convolution's set-up takes several times as long as its arithmetic::

    %p = aten::adaptive_avg_pool2d(%x, [1, 1])
    %y = aten::conv2d(%p, W, b, ...)          %y = unflatten(aten::linear(flatten(%p, -3), W, b))
"""

from dataclasses import replace

from ..ir import Builder, Node, Value
from ..ops import kinds, table
from ..program import Program


def linearize_pooled_convolutions(program: Program) -> bool:
    """Turn 1x1 convolutions of globally pooled images into linear layers."""
    pooled = [
        node
        for node in program.walk()
        if (request := program.requests.get(node.name)) and not request.literal
        if is_pointwise(node) and pooled_from(node.inputs[0]) is not None
    ]
    flat: dict[object, object] = {}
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


def is_pointwise(node: Node) -> bool:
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
        if (
            node.kind == "aten::unflatten"
            and node.const("dim") == -1
            and (linear := node.inputs[0].made_by("aten::linear"))
        ):
            rows = linear.inputs[0].made_by("aten::flatten")
            if (
                rows is None
                or rows.const("start_dim") != -3
                or (node.const("sizes") is ... or node.const("sizes")[1:] != [1, 1])
            ):
                return None
            value = rows.inputs[0]
        elif node.kind in kinds.ACTIVATIONS or is_pointwise(node):
            value = node.inputs[0]
        else:
            return None
