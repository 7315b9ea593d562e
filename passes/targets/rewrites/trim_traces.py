"""Removes the ops that tracing adds, which take a tenth of a decoding step.

%n = NumToTensor(size(%x, 3))
%half = Int(floor_divide(%n, tensor(2)))         %half = floordiv(size(%x, 3), 2)
%y = slice(%x, 0, 0, <no end>, 1)                %y is %x
"""

import torch

from ...analysis import effects
from ...analysis.aliasing import Aliases
from ...ir import Builder, Constant, Node, Value, types
from ...ops.geometry import NO_END
from ...program import Program

_ON_INTEGERS = {
    "aten::add": "aten::add.int",
    "aten::sub": "aten::sub.int",
    "aten::mul": "aten::mul.int",
    "aten::floor_divide": "aten::floordiv.int",
}


def trim_traces(program: Program) -> bool:
    """Do a trace's arithmetic on sizes with integers, and drop its slices of whole axes."""
    # Beside layers that work on more than a row, these ops take no time worth another graph.
    if not any(decision.per_row for decision in program.plan.quantized()):
        return False
    return remove_tracing_ops(program, ("aten::Int",))


def remove_tracing_ops(program: Program, readers: tuple[str, ...]) -> bool:
    """``trim_traces`` for any program. The ``readers`` are the ops that take a number out of a tensor."""
    aliases, changed = Aliases(program), False
    integers: dict[Value, Value] = {}
    for node in program.walk():
        if node.kind in readers and node.inputs[0] in integers:
            node.replace_with(integers[node.inputs[0]])
            changed = True
        elif _is_whole_slice(node, aliases):
            node.replace_with(node.inputs[0])
            changed = True
        elif (integer := _as_integer(node, integers)) is not None and not aliases.is_written(node.output):
            integers[node.output] = integer
    return changed


def _as_integer(node: Node, integers: dict[Value, Value]) -> Value | None:
    """The integer that a node's 0-d result holds, computed beside it."""
    if node.kind == "prim::NumToTensor":
        return node.inputs[0] if node.inputs[0].type == types.INT else None
    if node.kind not in _ON_INTEGERS or len(node.inputs) < 2 or node.inputs[0] not in integers:
        return None
    other = integers.get(node.inputs[1]) or _integer_constant(node.inputs[1])
    if other is None or (node.has_arg("alpha") and node.const("alpha") != 1) or effects.written_inputs(node):
        return None
    return Builder(node).op(_ON_INTEGERS[node.kind], integers[node.inputs[0]], other)


def _integer_constant(value: Value) -> Constant | None:
    data = value.data if isinstance(value, Constant) else None
    if isinstance(data, torch.Tensor) and data.dtype == torch.int64 and data.dim() == 0:
        return Constant(int(data))
    return Constant(data) if type(data) is int else None


def _is_whole_slice(node: Node, aliases: Aliases) -> bool:
    if (node.kind, node.overload) != ("aten::slice", "Tensor") or aliases.is_written(node.output):
        return False
    return [node.const(name) for name in ("start", "end", "step")] == [0, NO_END, 1]
