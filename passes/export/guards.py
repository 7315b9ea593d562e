"""Keeps the checks that a model makes of its inputs' sizes and values, which torch's exporter would drop.

    If(%wrong): raise ...         %one = index_select(tensor([1]), 0, long(%wrong))
    return (%y,)                  return (%y * %one,)

ONNX cannot raise, but a lookup past the end of a tensor fails. Each lookup reads the result of the one
before, through branches and loops, so that none is dead code.
"""

import torch
from torch import Tensor

from ..errors import ModelError
from ..ir import Block, Builder, Constant, Node, Value, constant, types
from ..program import Program
from ..simplify.freeze import fold_constants

_RAISE = "prim::RaiseException"


def keep_guards(program: Program, first_dtype: torch.dtype) -> None:
    """Make the first tensor among the results, which must be flat, depend on every guard."""
    body = program.methods["forward"].body
    if not _may_raise(body):
        return
    one, results = _chain(body, Constant(torch.ones(1))), body.results[0].node
    index = next((index for index, result in enumerate(results.inputs) if result.is_tensor), None)
    if index is None:
        raise ModelError(
            "An ONNX file can keep this model's checks of its inputs only if one result is a plain tensor. "
            "Return a tensor, or a tuple or dict of them."
        )
    depend = _and_one if first_dtype == torch.bool else _times_one
    results.set_input(index, Builder(results).inline(depend, results.inputs[index], one))
    fold_constants(program)


def _may_raise(block: Block) -> bool:
    return any(node.kind == _RAISE for node in block.walk())


def always_raises(block: Block) -> bool:
    return any(
        node.kind == _RAISE or (node.kind == "prim::If" and all(map(always_raises, node.blocks)))
        for node in block
    )


def _chain(block: Block, one: Value) -> Value:
    """Replace the block's guards by lookups that start from ``one``, and give the last."""
    for node in block:
        if node.kind == _RAISE:
            one = Builder(node).inline(_fail, one)
            node.erase()
        elif any(map(_may_raise, node.blocks)):
            one = _chain_loop(node, one) if node.kind == "prim::Loop" else _chain_branch(node, one)
    return one


def _chain_branch(branch: Node, one: Value) -> Value:
    raises = list(map(always_raises, branch.blocks))
    if not any(raises):
        for block in branch.blocks:
            last = _chain(block, one)
            block.end.set_inputs([*block.results, last])
        return _new_tensor(branch)
    build, (condition, raises_if) = Builder(branch), _unwrapped(branch.inputs[0], raises[0])
    one = build.inline(_look_up, one, _as_tensor(build, condition), raises_if)
    passing = branch.blocks[raises.index(False)]
    one = _chain(passing, one)
    for node in passing:
        node.move_before(branch)
    branch.replace_with(*passing.results)
    return one


def _chain_loop(loop: Node, one: Value) -> Value:
    (body,) = loop.blocks
    loop.set_inputs([*loop.inputs, one])
    last = _chain(body, _new_tensor(body.start))
    body.end.set_inputs([*body.results, last])
    return _new_tensor(loop)


def _new_tensor(node: Node) -> Value:
    node.outputs.append(Value(types.TENSOR, node))
    return node.outputs[-1]


def _unwrapped(condition: Value, truth: bool) -> tuple[Value, bool]:
    """The innermost condition, and the value that it has when the outermost is ``truth``."""
    node = condition.node
    if node.kind == "aten::__not__":
        return _unwrapped(node.inputs[0], not truth)
    if node.kind in ("aten::eq", "aten::ne") and isinstance(other := constant(node.inputs[1]), bool):
        is_equal = truth == (node.kind == "aten::eq")
        return _unwrapped(node.inputs[0], is_equal == other)
    return condition, truth


def _as_tensor(build: Builder, condition: Value) -> Value:
    test = condition.made_by("aten::Bool")
    return test.inputs[0] if test and test.inputs[0].is_tensor else build.op("aten::tensor.bool", condition)


def _look_up(one: Tensor, condition: Tensor, raises_if: bool) -> Tensor:
    return one.index_select(0, (condition.to(torch.bool).long() == int(raises_if)).long().reshape([1]))


def _fail(one: Tensor) -> Tensor:
    return one.index_select(0, one.long())


def _times_one(result: Tensor, one: Tensor) -> Tensor:
    return result * one[0].type_as(result)


def _and_one(result: Tensor, one: Tensor) -> Tensor:
    return torch.logical_and(result, one[0] > 0)
