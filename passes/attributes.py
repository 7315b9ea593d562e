"""Carries a model's attributes through its prepared form, as ``convert_jit`` may be asked for any."""

import torch

from .bridge import types
from .bridge.quiet import quiet
from .bridge.source import Source, join
from .ir import Node
from .ir.graph import GET_STATE
from .ops import kinds
from .program import Program

_BOOKKEEPING = ("training", "_is_full_backward_hook")


def carry_attributes(program: Program, model: torch.jit.ScriptModule) -> None:
    """Keep every attribute but the weights of submodules. Call this before freezing.

    One that only enters arithmetic stays a variable for now, so that it can still be preserved as
    one. The others may decide the graph's shape, and are folded as usual.
    """
    readers: dict[str, list[Node]] = {}
    for node in program.walk():
        if node.kind == GET_STATE:
            readers.setdefault(node.attrs["path"], []).extend(node.output.users)
    with quiet():
        source = Source(model)
        for owner in source.modules():
            for name, type_ in source.attribute_types(owner).items():
                path = join(owner.home, name)
                is_weight = bool(owner.home) and path in readers and types.is_mutable(type_)
                is_hidden = name.startswith("_") or name in _BOOKKEEPING
                if types.is_data(type_) and not (is_weight or is_hidden or _is_inside_whole(program, path)):
                    program.state.setdefault(path, source.slot(owner, name, type_))
                    program.carried.add(path)
                    if all(map(_is_plain_arithmetic, readers.get(path, ()))):
                        program.preserved.add(path)


def _is_inside_whole(program: Program, path: str) -> bool:
    """Whether the attribute belongs to a submodule that is kept whole."""
    while path := path.rpartition(".")[0]:
        if path in program.state:
            return True
    return False


def _is_plain_arithmetic(node: Node) -> bool:
    if node.kind in ("prim::Return", "prim::TupleConstruct"):
        return node.block.owner is None
    if node.kind not in kinds.BROADCASTING or not node.output.is_tensor:
        return False
    return any(value.node.kind in _ACTIVATION_SOURCES for value in node.inputs)


_ACTIVATION_SOURCES = kinds.WEIGHTED | kinds.ACTIVATIONS | {"prim::Param"}
