"""Runs convolutions in a row as one op, which takes a large image through them in bands of rows.

%joined = cat([%a, %b], ...)
%wide = convolution(%joined, ...)
%y = convolution(%wide, ...)                %y = convolution_chain([%a, %b, ...], ...)
"""

import math

from ...ir import Builder, Node, Value
from ...program import Program
from . import schemas

_CONVOLUTION, _CAT = map(schemas.op, ("convolution", "cat"))
# A tensor of one sample that had fewer bytes in calibration stays in the cache anyway.
_MIN_BYTES = 2**19
_RESULT = ("scale", "zero_point", "residual", "residual_scale", "residual_zero_point", "residual_last")


def chain_convolutions(program: Program) -> bool:
    """Join a convolution to the convolution or concatenation before it, if it alone reads a large result."""
    changed = False
    for last in reversed(list(program.walk())):
        if last.erased or not _is_link(last):
            continue
        layers = [last]
        while (
            (before := _large_source(layers[0], program))
            and _is_link(before)
            and before.const("residual") is None
        ):
            layers.insert(0, before)
        cat = before if before and before.kind == _CAT and before.const("dim") in (1, -3) else None
        if cat or len(layers) > 1:
            last.replace_with(_chain(cat, layers, program))
            for node in reversed(layers[:-1]):
                node.erase()
            changed = True
    return changed


def _is_link(node: Node) -> bool:
    if (
        node.kind != _CONVOLUTION
        or node.const("gate") is not None
        or node.const("output_padding") is not None
    ):
        return False
    return bool(node.serves) and len(node.const("stride")) == 2


def _large_source(conv: Node, program: Program) -> Node | None:
    """The op that gives a convolution's input, if that is large and has no other reader."""
    x = conv.arg("x")
    is_private = x.users == [conv] and conv.inputs.count(x) == 1 and x.made_by(_CONVOLUTION, _CAT)
    is_large = (
        conv.serves in program.statistics.shapes
        and math.prod(program.statistics.shapes[conv.serves].input_shape[-3:]) >= _MIN_BYTES
    )
    return x.node if is_private and is_large and x.node.block is conv.block else None


def _chain(cat: Node | None, layers: list[Node], program: Program) -> Value:
    def of_layers(name: str) -> list[object]:
        return [layer.const(name) for layer in layers]

    scales, zero_points = of_layers("x_scale"), of_layers("x_zero_point")
    parts = cat.arg("parts").node.inputs if cat else [layers[0].arg("x")]
    windows: list[int] = []
    for layer in layers:
        outputs, _, *size = program.weights[layer.serves][0].shape
        windows += [outputs, *size, *layer.const("stride"), *layer.const("padding"), *layer.const("dilation")]
    return Builder(layers[-1]).op(
        schemas.op("convolution_chain"),
        tensors=[*parts, *(layer.arg("packed") for layer in layers)],
        dim=cat.const("dim") if cat else -3,
        scales=[*(cat.const("scales") if cat else scales[:1]), *scales],
        zero_points=[*(cat.const("zero_points") if cat else zero_points[:1]), *zero_points],
        windows=windows,
        activations=" ".join(map(str, of_layers("activation"))),
        alphas=of_layers("alpha"),
        betas=of_layers("beta"),
        **{name: layers[-1].arg(name) for name in _RESULT},
    )
