"""Learns from trial runs what an ONNX file holds fixed: ranks, dtypes, and whether two tensors are one.

%n = aten::dim(%x)        %n = aten::dim(%x)
                          log(0, %n)
"""

from collections import defaultdict
from collections.abc import Callable

from torch import nn
from torch.jit import ScriptModule

from ..calibration.recorders import call_module, install
from ..ir import Builder, Constant, Node, Value, types
from ..program import Program

NEED_A_RANK = frozenset({"aten::flatten", "aten::unflatten", "aten::transpose"})
ASK_FOR_A_DTYPE = frozenset({"prim::dtype", "aten::is_floating_point"})

Trial = Callable[[ScriptModule], object]

_LOG = "_jitquant_answers"


class _Log(nn.Module):
    entries: list[tuple[int, int]]

    def __init__(self) -> None:
        super().__init__()
        self.entries = []

    def forward(self, index: int, answer: int) -> None:
        self.entries.append((index, answer))


def constant_answers(program: Program, trial: Trial) -> dict[Node, int]:
    """The result of each query of a type, and the operand's rank for each op of ``NEED_A_RANK``.

    A node is left out if ``trial`` does not reach it, or sees two answers.
    """
    logging = program.copy()
    install(logging, _LOG, _Log())
    for index, node in enumerate(list(logging.walk())):
        build = Builder.after(node)
        if (answer := _answer(node, build)) is not None:
            call_module(logging, build, _LOG, index, answer)
    module = logging.to_module(share_weights=True)
    trial(module)
    nodes, seen = list(program.walk()), defaultdict(set)
    for index, logged in getattr(module, _LOG).entries:
        seen[nodes[index]].add(logged)
    return {node: answers.pop() for node, answers in seen.items() if len(answers) == 1}


def _answer(node: Node, build: Builder) -> Value | None:
    if node.kind in NEED_A_RANK:
        return build.op("aten::dim", node.inputs[0])
    is_identity_test = node.kind == "aten::__is__" and all(x.is_tensor for x in node.inputs)
    if node.kind == "aten::dim" or node.kind in ASK_FOR_A_DTYPE or is_identity_test:
        return build.op("aten::Int.bool", node.output) if node.output.type == types.BOOL else node.output
    return None


def varying_values(program: Program) -> set[Value]:
    """The values whose rank or identity may depend on an input's sizes, whatever the trials saw."""
    varying: set[Value] = set()
    for node in program.walk():
        if node.blocks or node.kind in ("aten::squeeze", "aten::squeeze_"):
            varying.update(node.outputs, *(block.parameters for block in node.blocks))
        elif not varying.isdisjoint(node.inputs) and not _states_its_rank(node):
            varying.update(node.outputs)
    return varying


def _states_its_rank(node: Node) -> bool:
    if node.kind != "aten::reshape":
        return False
    shape = node.inputs[1]
    is_literal = isinstance(shape, Constant) or shape.made_by("prim::ListConstruct") is not None
    return is_literal and all(user.kind == "aten::reshape" for user in shape.users)
