"""Finds the tensors whose values grow with the size of an input, such as pixel coordinates.

No range that calibration saw holds for them. Each value gets a degree, which is the power of a size
that it is in proportion to: ``arange(w)`` has 1, and ``arange(w) / w`` has 0.
"""

from collections import defaultdict

from torch import Tensor

from ..analysis import effects
from ..analysis.flow import bases, is_index
from ..ir import Block, Constant, Node, Value, constant, types
from ..ops import kinds, table
from ..ops.traits import Trait
from ..program import Program
from ..reasons import Reason
from .findings import Findings, is_layer

_REASON = Reason("its values grow with the size of the input")

_SIZES = kinds.aten("size numel len") | {"prim::shape"}
_ALSO_RETURNS_INDICES = kinds.aten("max min topk sort")
# Other ops take numbers as sizes, axes and settings.
_TAKES_NUMBERS = kinds.aten("add sub rsub tensor as_tensor scalar_tensor") | {"prim::NumToTensor"}
_NUMBERS_BY_NAME = {
    "aten::arange": ("start", "end"),
    "aten::linspace": ("start", "end"),
    **dict.fromkeys(kinds.aten("full full_like new_full"), ("fill_value",)),
}
_POWERS = {"aten::sqrt": 0.5, "aten::rsqrt": -0.5, "aten::reciprocal": -1.0, "aten::square": 2.0}


def growing_values(program: Program) -> Findings:
    """The ops whose results grow with an input's size, and the layers that read those."""
    degrees: dict[Value, float] = defaultdict(float)
    findings = Findings()
    for method in program.methods.values():
        _visit_block(method.body, degrees)
    for node in program.walk():
        if is_layer(node) and degrees[node.inputs[0]] > 0:
            # A range for each row would still be shared by the coordinates and the cat's other operands.
            is_joined = any(base.node.kind == "aten::cat" for base in bases(node.inputs[0]))
            (findings.exact if is_joined else findings.without_fixed_range)[node] = _REASON
        elif any(degrees[value] > 0 for value in node.outputs if value.users):
            findings.float_results[node] = _REASON
    return findings


def _visit_block(body: Block, degrees: dict[Value, float]) -> None:
    for node in body:
        if node.kind == "prim::Loop":
            carried = zip(node.blocks[0].parameters[1:], node.inputs[2:], strict=True)
            degrees.update({parameter: degrees[value] for parameter, value in carried})
        for block in node.blocks:
            _visit_block(block, degrees)
        if node.blocks:
            for index, output in enumerate(reversed(node.outputs), 1):
                ends = [block.results[-index] for block in node.blocks if len(block.results) >= index]
                degrees[output] = max((degrees[value] for value in ends), default=0.0)
        else:
            degree = _degree(node, degrees)
            degrees.update(dict.fromkeys(node.outputs, degree))
            if node.kind in _ALSO_RETURNS_INDICES and len(node.outputs) == 2:
                degrees[node.outputs[1]] = 1.0
            for written in effects.written_inputs(node):
                degrees[written] = degree
                degrees.update({base: max(degrees[base], degree) for base in bases(written)})


def _degree(node: Node, degrees: dict[Value, float]) -> float:
    kind, inputs = kinds.functional(node.kind), [degrees[value] for value in node.inputs]
    op_def = table.describe_functional(node)
    if kind in _SIZES or op_def.has(Trait.RETURNS_INDICES) or _slices_coordinates(node, degrees):
        return 1.0
    if kind in kinds.aten("remainder fmod"):
        return min(inputs)
    if op_def.has(Trait.BOUNDED) or not inputs or _is_clamped(node):
        return 0.0
    if kind == "aten::cumsum" or _sums_an_image(node):
        return inputs[0] + 1
    if kind == "aten::mul":
        return inputs[0] + inputs[1]
    if kind in kinds.aten("div floordiv floor_divide true_divide"):
        return inputs[0] - inputs[1]
    if kind in _POWERS:
        return inputs[0] * _POWERS[kind]
    if kind == "aten::pow" and isinstance(exponent := constant(node.inputs[1]), int | float):
        return inputs[0] * exponent
    if op_def.has(Trait.READS_FIRST_ONLY | Trait.GATHERS) or kind == "aten::pow":
        return inputs[0]
    if kind in _NUMBERS_BY_NAME:
        return max(degrees[node.arg(name)] for name in _NUMBERS_BY_NAME[kind] if node.has_arg(name))
    if kind in _TAKES_NUMBERS or not any(map(_holds_tensors, node.outputs)):
        return max(inputs)
    operands = [value for value in node.inputs if _holds_tensors(value) and not is_index(value, node)]
    return max((degrees[value] for value in operands), default=0.0)


def _holds_tensors(value: Value) -> bool:
    return any(map(types.is_tensor, types.parts(value.type)))


def _sums_an_image(node: Node) -> bool:
    """Whether the op sums over several axes. A sum over one may be over features, whose number is fixed."""
    axes = node.const("dim") if node.kind == "aten::sum" and node.has_arg("dim") else None
    return isinstance(axes, list) and len(axes) > 1


def _is_clamped(node: Node) -> bool:
    limits = [constant(limit, None) for limit in node.inputs[1:]]
    return node.kind == "aten::clamp" and all(limit is not None for limit in limits)


def _slices_coordinates(node: Node, degrees: dict[Value, float]) -> bool:
    """Whether the op slices a constant that rises along the axis, to a length that depends on an input."""
    if node.kind != "aten::slice" or node.overload != "Tensor" or degrees[node.arg("end")] <= 0:
        return False
    coordinates, axis = node.inputs[0], node.const("dim")
    while coordinates.made_by("aten::slice"):
        coordinates = coordinates.node.inputs[0]
    if not isinstance(coordinates, Constant) or axis is ...:
        return False
    data: Tensor = coordinates.data
    if not data.numel() or not -data.dim() <= axis < data.dim() or data.size(axis) < 2:
        return False
    # Some other axis may hold the larger values, so compare each line along this one with itself.
    near, far = (half.detach().abs().amax(axis) for half in data.float().chunk(2, axis))
    return bool((far > 1.5 * near).float().mean() >= 0.5)
