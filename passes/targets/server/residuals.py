"""What makes oneDNN's in-place residual sum safe: equal shapes, and a residual that is dead afterwards."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...analysis import effects
from ...choosing.pooled_convolutions import keeps_shape, pooled_from
from ...ir import Builder, Node, Value, signatures
from ...ops import table
from ...ops.traits import Trait
from ...program import Program

_FARTHEST_ANCESTOR = 32
_BINARY = "onednn::qconv2d_pointwise"


@dataclass(frozen=True)
class _Shape:
    """An image's shape in terms of an ancestor's: the same batch, and on each axis
    ``(size + offset) // stride``. ``channels`` is None while they are the ancestor's."""

    channels: int | None = None
    axes: tuple[tuple[int, int], ...] = ((0, 1), (0, 1))

    def through(self, node: Node) -> "_Shape":
        """The same shape in terms of the input of ``node``, a convolution or a pool."""
        is_conv = node.kind == "aten::conv2d"
        window = list(node.const("weight").shape[2:]) if is_conv else node.const("kernel_size")
        dilation = node.const("dilation") if node.has_arg("dilation") else [1]
        settings = (window, node.const("stride") or window, node.const("padding"), dilation)
        axes = []
        for (offset, stride), size, step, pad, gap in zip(
            self.axes, *((s * 2)[:2] for s in settings), strict=True
        ):
            axes.append((2 * pad - gap * (size - 1) - 1 + step + offset * step, step * stride))
        channels = len(node.const("weight")) if is_conv and self.channels is None else self.channels
        return _Shape(channels, tuple(axes))


def same_shape(first: Value, second: Value) -> bool:
    """Whether two images have equal shapes for every input, as they come from one ancestor alike."""
    known = dict(_ancestors(first))
    for ancestor, shape in _ancestors(second):
        if ancestor in known:
            shapes = {
                replace(s, channels=s.channels or _channels(ancestor)) for s in (shape, known[ancestor])
            }
            return len(shapes) == 1
    return False


def _ancestors(value: Value) -> Iterator[tuple[Value, _Shape]]:
    shape = _Shape()
    for _ in range(_FARTHEST_ANCESTOR):
        yield value, shape
        node = value.node
        if node.kind in ("aten::conv2d", "aten::max_pool2d", "aten::avg_pool2d"):
            if any(v.node.kind != "prim::Constant" for v in node.inputs[1:]):
                return
            if node.has_arg("ceil_mode") and node.const("ceil_mode"):
                return
            shape, value = shape.through(node), node.inputs[0]
        elif keeps_shape(node) or table.has(node, Trait.KEEPS_SHAPE) or _has_a_number(node):
            value = node.inputs[0]
        elif node.kind == "aten::mul" and shape.channels and (gated := _gated(node)) is not None:
            value = gated
        else:
            return


def _has_a_number(node: Node) -> bool:
    return table.has(node, Trait.BROADCASTS) and node.overload == "Scalar"


def _gated(product: Node) -> Value | None:
    """The x of ``x * gate``, where the gate is a 1x1 image computed from x's mean.

    The gate may widen an x of one channel, which the next convolution settles.
    """
    pairs = (product.inputs, product.inputs[::-1])
    return next((x for x, gate in pairs if pooled_from(gate) is x), None)


def _channels(value: Value) -> int | None:
    """From a convolution that takes the image, or else from one that made it."""
    for user in value.users:
        if user.kind == "aten::conv2d" and user.inputs[0] is value and user.const("weight") is not ...:
            if user.const("groups") is not ... and user.block is value.node.block:
                return int(user.const("weight").shape[1] * user.const("groups"))
    return next((shape.channels for _, shape in _ancestors(value) if shape.channels), None)


def reuse_residuals(program: Program) -> bool:
    """Let a sum overwrite its residual rather than a copy, where nothing needs the residual later."""
    changed = False
    order = {node: index for index, node in enumerate(program.walk())}
    for node in program.walk():
        if node.kind != _BINARY or not node.has_arg("qaccum"):
            continue
        if (copy := node.arg("qaccum").made_by("aten::clone")) is None:
            continue
        residual, maker = copy.inputs[0], copy.inputs[0].node
        others = [user for user in effects.data_users(residual) if user is not copy]
        is_dead = all(_only_reads(user) and order.get(user, len(order)) < order[copy] for user in others)
        if not is_dead or maker.block is not node.block:
            continue
        if maker.kind.startswith("onednn::"):
            copy.replace_with(residual)
            changed = True
        elif maker.kind in ("aten::maximum", "aten::cat"):
            # These give new tensors too, but not always channels-last ones.
            copy.kind, copy.signature = "aten::contiguous", signatures.find("aten::contiguous")
            changed = True
    return _keep_copies_apart(program) or changed


def _keep_copies_apart(program: Program) -> bool:
    """Older torches, to which the sum is pure, would merge equal copies. An idle write stops that."""
    sums = [node for node in program.walk() if node.kind == _BINARY and node.has_arg("qaccum")]
    copies = {node: copy for node in sums if (copy := node.arg("qaccum").made_by("aten::clone"))}
    counts = Counter(copy.inputs[0] for copy in copies.values())
    twins = [node for node, copy in copies.items() if counts[copy.inputs[0]] > 1]
    for node in twins:
        node.set_arg("qaccum", Builder(node).op("aten::requires_grad_", node.arg("qaccum"), False))
    return bool(twins)


def _only_reads(user: Node) -> bool:
    # A cast of uint8 to float copies, though its schema allows it not to.
    return effects.returns_fresh_tensors(user) or user.kind == "aten::to"
