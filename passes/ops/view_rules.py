"""What the ops that only move elements do along each axis. ``axes`` explains the rules."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ..ir import Constant, Node, Value, constant, types
from . import symbolic
from .axes import Axes, Operands, Read, Rules, across, axis_index, broadcast_read, integer, shape_of
from .definition import results
from .geometry import NO_END
from .symbolic import Shape, Size, Unproved, axis_of, product, sized

rule = Rules()

FIRST, LAST = slice(0, 1, 1), slice(-1, None, 1)
_TAKING_SPANS = (("aten::select", "int"), ("aten::narrow", ""), ("aten::slice", "Tensor"))


def _axes(operands: Operands, named: Value, rank: int) -> list[int]:
    """The axes that an integer or a list names."""
    items = [named] if named.type == types.INT else operands.items(named)
    return [axis_index(integer(operands, item), rank) for item in items]


def _operand(node: Node, operands: Operands, name: str = "dim") -> tuple[Shape, int]:
    """The first operand's shape, and the axis that an argument names."""
    shape = shape_of(operands, node.inputs[0])
    return shape, _axes(operands, node.arg(name), len(shape))[0]


def _reshaped(node: Node, shape: Shape, result: Shape) -> Axes:
    return Axes(result, [Read(node.inputs[0], shape, (None,) * len(shape))], reshapes=True)


@rule("view. reshape. _unsafe_view.")
def _reshape(node: Node, operands: Operands) -> Axes:
    shape = operands.shape(node.inputs[0])
    sizes = operands.sizes(node.inputs[1], shape or ())
    if shape is None:
        # This is how a mask is given the axes of attention's scores.
        if not all(size in symbolic.WHOLE or (size.is_fixed and size.is_natural) for size in sizes):
            raise Unproved("has an operand of unknown shape")
        shape = tuple(filter(None, map(axis_of, sizes)))
    return _reshaped(node, shape, symbolic.reshaped(shape, sizes))


@rule("view_as. reshape_as.")
def _reshape_like(node: Node, operands: Operands) -> Axes:
    shape, like = (shape_of(operands, x) for x in node.inputs)
    axes = _reshaped(node, shape, symbolic.reshaped(shape, list(map(product, like))))
    return replace(axes, unread=node.inputs[1:])


@rule("flatten.using_ints")
def _flatten(node: Node, operands: Operands) -> Axes:
    (shape, first), (_, last) = _operand(node, operands, "start_dim"), _operand(node, operands, "end_dim")
    merged = axis_of(*itertools.chain(*shape[first : last + 1]))
    return _reshaped(node, shape, (*shape[:first], merged, *shape[last + 1 :]))


@rule("unflatten.int")
def _unflatten(node: Node, operands: Operands) -> Axes:
    shape, axis = _operand(node, operands)
    whole = shape[axis : axis + 1]
    parts = symbolic.reshaped(whole, operands.sizes(node.arg("sizes"), whole))
    return _reshaped(node, shape, (*shape[:axis], *parts, *shape[axis + 1 :]))


def _permuted(node: Node, shape: Shape, order: Sequence[int | None]) -> Axes:
    """``order`` has the operand's axis for each of the result's, or None for a new one."""
    along = tuple(order.index(axis) if axis in order else None for axis in range(len(shape)))
    result = tuple(() if axis is None else shape[axis] for axis in order)
    return Axes(result, [Read(node.inputs[0], shape, along)])


@rule("unsqueeze.")
def _unsqueeze(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    axis = axis_index(integer(operands, node.arg("dim")), len(shape) + 1)
    return _permuted(node, shape, [*range(axis), None, *range(axis, len(shape))])


@rule("squeeze.dim squeeze.dims")
def _squeeze(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    axes = _axes(operands, node.arg("dim"), len(shape))
    if any(product(shape[axis]).constant is None for axis in axes):
        raise Unproved("takes an axis away for only some inputs")
    return _permuted(node, shape, [axis for axis in range(len(shape)) if shape[axis] or axis not in axes])


@rule("transpose.int")
def _transpose(node: Node, operands: Operands) -> Axes:
    (shape, first), (_, second) = _operand(node, operands, "dim0"), _operand(node, operands, "dim1")
    swaps = {first: second, second: first}
    return _permuted(node, shape, [swaps.get(axis, axis) for axis in range(len(shape))])


@rule("permute.")
def _permute(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    return _permuted(node, shape, _axes(operands, node.arg("dims"), len(shape)))


@rule("movedim")
def _movedim(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    sources, goals = (_axes(operands, value, len(shape)) for value in node.inputs[1:])
    moved = dict(zip(goals, sources, strict=False))
    others = iter([*(axis for axis in range(len(shape)) if axis not in moved.values()), None])
    return _permuted(
        node, shape, [moved[axis] if axis in moved else next(others) for axis in range(len(shape))]
    )


@rule("expand. expand_as.")
def _expand(node: Node, operands: Operands) -> Axes:
    x, given = node.inputs[:2]
    shape = operands.shape(x)
    if given.is_tensor:
        result = shape_of(operands, given)
    else:
        sizes = operands.sizes(given, shape or ())
        own = [None] * len(sizes) if shape is None else [*[None] * len(sizes), *shape][-len(sizes) :]
        result = tuple(_expanded(axis, size) for axis, size in zip(own, sizes, strict=False))
    if shape is not None and not isinstance(x, Constant):
        symbolic.broadcast([shape, result])
    return Axes(result, [broadcast_read(operands, x, result, range(len(result)))])


def _expanded(axis: symbolic.Axis | None, size: Size) -> symbolic.Axis:
    if size.constant == -1 or (axis and product(axis) == size):
        return sized(None) if axis is None else axis
    return _of_copies(size)


def _of_copies(size: Size) -> symbolic.Axis:
    """An axis whose elements are all the same, so that the samples may be taken for its outermost factor."""
    outer = [factor for factor in symbolic.WHOLE if size.power(factor) > 0]
    inner = size / product(outer)
    if not (inner.is_natural and inner.is_fixed and (inner.is_whole or not outer)):
        raise Unproved("has sizes that may not keep samples apart")
    return axis_of(*outer, inner)


@rule("new_zeros. new_ones. new_full.")
def _new(node: Node, operands: Operands) -> Axes:
    return Axes(tuple(map(_of_copies, operands.sizes(node.inputs[1], ()))), [], unread=node.inputs[:1])


@rule("repeat.")
def _repeat(node: Node, operands: Operands) -> Axes:
    shape, counts = shape_of(operands, node.inputs[0]), operands.sizes(node.inputs[1], ())
    if len(counts) != len(shape):
        raise Unproved("has operands of different ranks")
    axes = [axis for axis, count in enumerate(counts) if count != symbolic.ONE]
    return across(node.inputs[0], shape, axes, [axis_of(*_of_copies(counts[n]), *shape[n]) for n in axes])


@rule("select.int")
def _select(node: Node, operands: Operands) -> Axes:
    shape, axis = _operand(node, operands)
    return across(node.inputs[0], shape, [axis], None)


@rule("narrow.")
def _narrow(node: Node, operands: Operands) -> Axes:
    shape, axis = _operand(node, operands)
    return across(node.inputs[0], shape, [axis], [axis_of(operands.number(node.arg("length")))])


@rule("slice.Tensor")
def _slice(node: Node, operands: Operands) -> Axes:
    shape, axis = _operand(node, operands)
    taken, size = span(node), product(shape[axis]).constant
    if taken == slice(0, None, 1):
        return across(node.inputs[0], shape, [], [])
    length = None if size is None or taken is None else len(range(size)[taken])
    # There is at least one position.
    if taken in (FIRST, LAST) and shape[axis] == (symbolic.LENGTH,):
        length = 1
    return across(node.inputs[0], shape, [axis], [sized(length)])


def span(node: Node) -> slice | None:
    """The constant part of an axis that ``select``, ``narrow`` or ``slice`` takes."""
    name, limits = (node.kind, node.overload), [constant(value) for value in node.inputs[2:]]
    if name not in _TAKING_SPANS or ... in limits:
        return None
    if node.kind == "aten::slice":
        start, end, step = limits
        return slice(start or 0, None if end == NO_END else end, step) if step > 0 else None
    start, length = (*limits, 1)[:2]
    return slice(start, start + length or (None if start < 0 else 0), 1)


@rule("unbind.int chunk. split.Tensor split.sizes split. split_with_sizes.")
def _split(node: Node, operands: Operands) -> Axes:
    shape, axis = _operand(node, operands)
    count, size, setting = len(results(node)), product(shape[axis]).constant, constant(node.inputs[1])
    if not count:
        raise Unproved("gives a list of unknown length")
    if node.kind == "aten::unbind":
        axes = across(node.inputs[0], shape, [axis], None)
        return replace(axes, parts=[axes.shape] * count)
    widths = setting if isinstance(setting, list) else [None] * count
    if isinstance(setting, int) and size:
        width = -(-size // setting) if node.kind == "aten::chunk" else setting
        widths = [min(width, size - start) for start in range(0, size, width)]
    parts = [across(node.inputs[0], shape, [axis], [sized(width)]) for width in widths]
    return replace(parts[0], parts=[part.shape for part in parts])


@rule("cat. stack.")
def _join(node: Node, operands: Operands) -> Axes:
    items, is_new = operands.items(node.inputs[0]), node.kind == "aten::stack"
    known = [shape for x in items if not isinstance(x, Constant) and (shape := operands.shape(x)) is not None]
    if len(set(map(len, known))) != 1:
        raise Unproved("has operands of different ranks")
    axis = axis_index(integer(operands, node.arg("dim")), len(known[0]) + is_new)
    others = [shape if is_new else (*shape[:axis], *shape[axis + 1 :]) for shape in known]
    common = symbolic.broadcast(others)
    if any(
        symbolic.count(x, factor) != symbolic.count(common, factor)
        for x in others
        for factor in symbolic.WHOLE
    ):
        raise Unproved("pairs samples or positions with another axis")
    along = tuple(None if n == axis else n for n in range(len(common) + 1) if n != axis or not is_new)
    like = common if is_new else (*common[:axis], sized(None), *common[axis:])
    shapes = [like if isinstance(x, Constant) else operands.shape(x) or like for x in items]
    widths = [1 if is_new else product(shape[axis]).constant for shape in shapes]
    total = None if None in widths else sum(filter(None, widths))
    reads = [Read(x, shape, along) for x, shape in zip(items, shapes, strict=True)]
    return Axes((*common[:axis], sized(total), *common[axis:]), reads)


@rule("gather.")
def _gather(node: Node, operands: Operands) -> Axes:
    (shape, axis), index = _operand(node, operands), node.arg("index")
    # Along any other axis the indices may be fewer than the elements.
    picked = [n for n in range(len(shape)) if n == axis or symbolic.is_fixed(shape[n])]
    if (own := operands.shape(index)) is None:
        axes = across(node.inputs[0], shape, picked, [sized(None) for _ in picked])
        return replace(axes, reads=[*axes.reads, Read(index, axes.shape, axes.reads[0].along)])
    if len(own) != len(shape):
        raise Unproved("has operands of different ranks")
    axes = across(node.inputs[0], shape, picked, [own[n] for n in picked])
    if axes.shape != own or not symbolic.is_fixed(*(own[n] for n in picked if n != axis)):
        raise Unproved("pairs samples or positions with another axis")
    return replace(axes, reads=[*axes.reads, Read(index, own, tuple(range(len(own))))])


@rule("pad. constant_pad_nd.")
def _pad(node: Node, operands: Operands) -> Axes:
    shape, sides = shape_of(operands, node.inputs[0]), operands.items(node.arg("pad"))
    padded = {axis_index(-1 - n // 2, len(shape)) for n, side in enumerate(sides) if constant(side) != 0}
    return across(node.inputs[0], shape, sorted(padded), [sized(None) for _ in padded])


@rule("pixel_shuffle. pixel_unshuffle.")
def _pixel_shuffle(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    image = range(axis_index(-3, len(shape)), len(shape))
    return across(node.inputs[0], shape, image, [sized(None) for _ in image])
