"""Pooling, means over an image's positions, and resizing."""

from ...analysis.aliasing import Aliases
from ...analysis.tensors import TensorFacts
from ...backend.match import Match
from ...backend.target import MISSES_INPUT, Candidate, Kernel, Trap
from ...ir import Builder, Node, Value, constant
from ...lowering.layout import picks_by_layout
from ...ops import geometry, kinds
from ...program import Program
from ...quant.precision import Scheme
from . import schemas

_OTHER_AXES = Trap(
    "only a mean over an image's positions has a kernel", lambda op: not averaged_axes(op.node)
)


def kernels() -> dict[tuple[str, Scheme], Kernel]:
    overdetermined = Trap("it is given both a size and scale factors", _has_size_and_factors)
    ambiguous = Trap("the pixels that torch picks depend on the layout", lambda op: picks_by_layout(op.node))
    resize_traps = [overdetermined, ambiguous]
    adaptive = schemas.op("adaptive_avg_pool")
    by_name = {
        "max_pool": Kernel(schemas.op("max_pool"), _max_pool, [MISSES_INPUT]),
        "avg_pool": Kernel(schemas.op("avg_pool"), _avg_pool, float_output=True),
        "adaptive_avg_pool": Kernel(adaptive, _average, float_output=True),
        "mean": Kernel(adaptive, _average, [_OTHER_AXES], float_output=True),
        "upsample": Kernel(schemas.op("resize"), _resize, resize_traps, float_output=True),
    }
    partial = Trap("it averages only a part of the image", lambda op: not is_global_average(op.node))
    in_float = Kernel(adaptive, _average, [partial], incidental=True)
    floats = {"adaptive_avg_pool": in_float, "mean": in_float}
    floats["max_pool"] = Kernel(schemas.op("float_max_pool"), _max_pool, [MISSES_INPUT], incidental=True)
    return {(name, Scheme.STATIC): kernel for name, kernel in by_name.items()} | {
        (name, Scheme.FLOAT): kernel for name, kernel in floats.items()
    }


def note_ranks(program: Program) -> bool:
    """Note on each mean and batch norm the proved rank of its operand, which the lowered graph hides."""
    facts = TensorFacts(Aliases(program), program.walk())
    for node in program.walk():
        if node.kind in ("aten::mean", "aten::batch_norm"):
            node.rank = facts.rank(node.inputs[0], node)
    return False


def averaged_axes(node: Node) -> int:
    """How many axes an adaptive pool, or a mean over an image's positions, averages. 0 for any other op."""
    if node.kind in kinds.ADAPTIVE_POOLS:
        return geometry.spatial_axes(node)
    if (node.kind, node.overload) != ("aten::mean", "dim") or node.rank not in (3, 4, 5):
        return 0
    dims = node.const("dim")
    if not isinstance(dims, list) or node.const("keepdim") is ... or node.const("dtype") is not None:
        return 0
    positions = sorted(dim + node.rank if dim < 0 else dim for dim in dims)
    return len(dims) if positions == list(range(2, node.rank)) else 0


def is_global_average(node: Node) -> bool:
    if not averaged_axes(node):
        return False
    return node.kind == "aten::mean" or node.const("output_size") in ([1], [1, 1], [1, 1, 1])


def shaped_as_result(build: Builder, node: Node, pooled: Value) -> Value:
    """A mean may drop the axes that it averages, which a pool keeps."""
    drops_axes = node.kind == "aten::mean" and not node.const("keepdim")
    return build.op("aten::flatten.using_ints", pooled, 1) if drops_axes else pooled


def _average(match: Match) -> Value:
    node, x = match.node, match.unconverted(match.node.inputs[0])
    if isinstance(x, Value):
        pooled = match.build.op(schemas.op("global_average"), x, averaged_axes(node))
        return shaped_as_result(match.build, node, pooled)
    size = [1] * averaged_axes(node) if node.kind == "aten::mean" else node.arg("output_size")
    pooled = match.build.op(
        schemas.op("adaptive_avg_pool"), *schemas.operand(x), size, *schemas.output(match.output)
    )
    return shaped_as_result(match.build, node, pooled)


def _max_pool(match: Match) -> Value:
    settings = (*_window(match), _per_axis(match, "dilation"), match.node.arg("ceil_mode"))
    if match.inputs:
        return match.build.op(schemas.op("max_pool"), match.x, *settings)
    return match.build.op(schemas.op("float_max_pool"), match.node.inputs[0], *settings)


def _avg_pool(match: Match) -> Value:
    node = match.node
    divisor = node.arg("divisor_override") if node.has_arg("divisor_override") else None
    settings = (*_window(match), node.arg("ceil_mode"), node.arg("count_include_pad"), divisor)
    operand = schemas.operand(match.inputs[0])
    return match.build.op(schemas.op("avg_pool"), *operand, *settings, *schemas.output(match.output))


def _window(match: Match) -> tuple[Value, Value, Value]:
    """A pool's size, stride and padding."""
    size = _per_axis(match, "kernel_size")
    return size, _per_axis(match, "stride", size), _per_axis(match, "padding")


def _per_axis(match: Match, name: str, default: Value | None = None) -> Value:
    """A setting with a number for each axis, though the op may give one for all, or none for ``default``."""
    given, axes = match.node.arg(name), geometry.spatial_axes(match.node)
    default = default or given
    if constant(given) is ...:
        return match.build.inline(_listed, given, axes, default)
    return match.build.value(geometry.per_axis(match.node, name)) if constant(given) else default


def _listed(given: list[int], axes: int, default: list[int]) -> list[int]:
    if len(given) == 1:
        return given * axes
    return given if len(given) > 0 else default


def _has_size_and_factors(op: Candidate) -> bool:
    factors = [name for name in ("scales", "scales_d", "scales_h", "scales_w") if op.node.has_arg(name)]
    return any(op.node.const(name) is not None for name in factors)


def _resize(match: Match) -> Value:
    node, is_linear = match.node, match.node.has_arg("align_corners")
    factors = node.arg("scale_factors") if node.has_arg("scale_factors") else None
    method = ("linear", node.arg("align_corners")) if is_linear else ("nearest", False)
    arguments = (*schemas.operand(match.inputs[0]), node.arg("output_size"), factors, *method)
    return match.build.op(schemas.op("resize"), *arguments, *schemas.output(match.output))
