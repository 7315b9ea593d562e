"""Repeats the lowered code for one group of samples until the batch is done.

    %start = placeholder::first_sample()                 while %start < %batch:
    ...                                                    ...
    %y = placeholder::group_result(%part, %rows, ...)      %y[%rows] = %part
                                                           %start += %count

The loop comes last, so that no pass takes its writes for the model's.
"""

from typing import Any

import torch
from torch import Tensor

from ..analysis.flow import closure
from ..ir import Block, Builder, Node, Value, constant, types
from ..ir.signatures import Argument, Signature
from ..ops.float_ops import FIRST_SAMPLE, GROUP_RESULT
from ..ops.geometry import NO_END
from ..program import Program
from ..simplify.freeze import fold_scalars
from .interpreter import operands

_FIRST_SAMPLE = Signature(FIRST_SAMPLE, "", (), (Argument("", types.INT),))
_GROUP_RESULT = Signature(
    GROUP_RESULT,
    "",
    (
        Argument("part", types.TENSOR, aliased=True),
        Argument("axis", types.INT),
        Argument("is_split", types.BOOL),
        Argument("rows", types.OPTIONAL_TENSOR),
        *(Argument(name, types.INT) for name in ("start", "count", "batch")),
    ),
    (Argument("", types.TENSOR, aliased=True),),
)
_EMPTY_GROUP = "jitquant: a group of samples is empty"


def first_sample(build: Builder) -> Value:
    return build.node(FIRST_SAMPLE, [], [types.INT], _FIRST_SAMPLE).output


def group_result(build: Builder, *arguments: Any) -> Value:
    """The whole batch's tensor, of which this group has computed a part."""
    return build.node(GROUP_RESULT, arguments, [types.TENSOR], _GROUP_RESULT).output


def require_members(count: int) -> None:
    """This keeps the loop finite, and tells ``torch.export`` that a size is positive."""
    if count < 1:
        raise RuntimeError("jitquant: a group of samples is empty")


def group_choice(loop: Node) -> Node | None:
    """The branch that picks the next group, if this is a loop over groups.

    Its condition, whether to split the batch, is the ``and`` of whether that pays and whether it is right.
    """
    branch = (
        next((node for node in loop.blocks[0] if node.blocks), None) if loop.kind == "prim::Loop" else None
    )
    errors = (
        [node for node in branch.blocks[0].walk() if node.kind == "prim::RaiseException"] if branch else []
    )
    return branch if any(_EMPTY_GROUP in str(constant(error.inputs[0])) for error in errors) else None


def loop_over_groups(program: Program) -> bool:
    """Put the code that group_samples wrote for one group into a loop."""
    starts = [node for node in program.walk() if node.kind == FIRST_SAMPLE]
    for start in starts:
        _loop(start, [user for user in start.output.users if user.kind == GROUP_RESULT])
    if starts:
        fold_scalars(program)
    return bool(starts)


def _loop(start: Node, results: list[Node]) -> None:
    nodes = list(start.block)
    end = min(results, key=nodes.index)
    # Lowering may have put a conversion just before a later result.
    later = set(nodes[nodes.index(end) :])
    parts = closure((x.arg("part") for x in results), lambda x: operands(x.node) if x.node in later else ())
    inside = nodes[nodes.index(start) + 1 : nodes.index(end)]
    inside += [node for node in nodes if node in later and not parts.isdisjoint(node.outputs)]
    carried = [types.INT, *[types.OPTIONAL_TENSOR] * len(results)]
    loop = Builder(start).node("prim::Loop", [NO_END, True, 0, *[None] * len(results)], carried)
    body: Block = loop.add_block([types.INT, *carried])
    _, position, *wholes = body.parameters
    for node in inside:
        node.move_before(body.end)
    start.replace_with(position)

    build = Builder(body.end, loop)
    filled = [
        build.inline(_put, whole, *result.inputs) for whole, result in zip(wholes, results, strict=True)
    ]
    following = build.op("aten::add.int", position, end.arg("count"))
    goes_on = build.op(
        "aten::__and__.bool", end.arg("is_split"), build.op("aten::lt.int", following, end.arg("batch"))
    )
    body.end.set_inputs([goes_on, following, *filled])
    for result, whole in zip(results, loop.outputs[1:], strict=True):
        result.replace_with(Builder(result).node("prim::unchecked_cast", [whole], [types.TENSOR]).output)


def _put(
    whole: Tensor | None,
    part: Tensor,
    axis: int,
    is_split: bool,
    rows: Tensor | None,
    start: int,
    count: int,
    batch: int,
) -> Tensor:
    if not is_split:
        return part
    if whole is None:
        sizes = list(part.size())
        sizes[axis] = batch
        # This keeps the order of the part's strides.
        whole = torch.empty_like(part.narrow(axis, 0, 1).expand(sizes))
    if rows is None:
        whole.narrow(axis, start, count).copy_(part)
    else:
        whole.index_copy_(axis, rows, part)
    return whole
