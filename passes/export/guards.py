"""Keeps the checks that a model makes of its inputs' values, which torch's exporter would drop.

    If(Bool(%wrong)): raise ...         %one = index_select(tensor([1]), 0, long(%wrong))
    return (%y,)                        return (%y * %one,)

ONNX cannot raise, but a lookup past the end of a tensor fails. A traced model needs that: its guards
stand for the branches that the trace does not hold.
"""

import torch
from torch import Tensor

from ..ir import Builder, Constant, Node, Value, constant
from ..program import Program


def keep_guards(program: Program) -> bool:
    """Make the first result depend on a lookup that fails where a guard would raise. Results must be flat."""
    body = program.methods["forward"].body
    results = body.results[0].made_by("prim::TupleConstruct")
    first = next((x for x in results.inputs if x.is_tensor), None) if results else None
    if results is None or first is None:
        return False
    faults = [fault for node in body if (fault := _fault(node)) is not None]
    if not faults:
        return False
    build, count = Builder(results), faults[0]
    for fault in faults[1:]:
        count = build.op("aten::add.Tensor", count, fault)
    results.set_input(results.inputs.index(first), build.inline(_unless, first, count, torch.ones(1)))
    return True


def _fault(branch: Node) -> Value | None:
    """A tensor that is 1 if the node raises and else 0, for a guard on a tensor or on a plain argument."""
    if branch.kind != "prim::If":
        return None
    raises = [any(node.kind == "prim::RaiseException" for node in block) for block in branch.blocks]
    if sum(raises) != 1:
        return None
    condition, raises_if = _unwrapped(branch.inputs[0], raises[0])
    test = condition.node
    if test.kind == "aten::Bool" and test.inputs[0].is_tensor:
        return Builder(test).inline(_has_truth, test.inputs[0], raises_if)
    if all(isinstance(x, Constant) or _is_plain_argument(x) for x in test.inputs or [condition]):
        build = Builder(branch)
        return build.inline(_has_truth, build.op("aten::tensor.bool", condition), raises_if)
    return None


def _unwrapped(condition: Value, truth: bool) -> tuple[Value, bool]:
    """The innermost condition, and the truth that it has when the outermost has ``truth``."""
    node = condition.node
    if node.kind == "aten::__not__":
        return _unwrapped(node.inputs[0], not truth)
    if node.kind in ("aten::eq", "aten::ne") and isinstance(other := constant(node.inputs[1]), bool):
        is_equal = truth == (node.kind == "aten::eq")
        return _unwrapped(node.inputs[0], is_equal == other)
    return condition, truth


def _is_plain_argument(value: Value) -> bool:
    return value.node.kind == "prim::Param" and value.type.kind() in ("BoolType", "IntType", "FloatType")


def _has_truth(condition: Tensor, truth: bool) -> Tensor:
    return (condition.to(torch.bool).long() == int(truth)).long().reshape([1])


def _unless(result: Tensor, faults: Tensor, one: Tensor) -> Tensor:
    return result * one.index_select(0, faults)[0].type_as(result)
