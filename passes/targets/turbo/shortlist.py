"""Lets a generator ask its head for only the best logits, which takes half as long.

    %y = dynamic_linear(%x, ...)        %y = If(%best > 0): shortlisted_linear(%x, ..., %best, %excluded)
                                             else: dynamic_linear(%x, ...)

``forward`` gains the arguments ``best`` and ``excluded``. By default it gives every logit.
"""

import torch
from torch import Tensor

from ...bridge import holders
from ...ir import Builder, Node, Value, types
from ...ir.graph import GET_STATE
from ...program import Program
from . import dynamic_linear, schemas

SHORTLISTED_LINEAR = schemas.op("shortlisted_linear")


class PackedHead:
    """Holds a head's pack and its high nibbles, and saves only the plain weights."""

    def __init__(self, state: tuple[Tensor, Tensor, Tensor, int]) -> None:
        self.packed = torch.ops.jitquant_turbo.pack(*state)
        self.nibbles = torch.ops.jitquant_turbo.high_nibbles(self.packed)

    def __getstate__(self) -> tuple[Tensor, Tensor, Tensor, int]:
        state: tuple[Tensor, Tensor, Tensor, int] = torch.ops.jitquant_turbo.unpack(self.packed)
        return state


def shortlist_head(program: Program) -> bool:
    """Give a decoder's head a kernel that computes only the best logits exactly."""
    head = _head(program) if program.settings.is_decoder else None
    if head is None:
        return False
    holder = head.arg("packed").node.inputs[0]
    _hold_nibbles(program, holder.node.attrs["path"])
    method = program.methods["forward"]
    best = method.add_argument("best", types.INT, 0)
    excluded = method.add_argument("excluded", types.OPTIONAL_TENSOR, None)

    def shortlisted(build: Builder) -> Value:
        nibbles = build.attribute(holder, "nibbles", types.TENSOR)
        return build.op(SHORTLISTED_LINEAR, *head.inputs[:4], nibbles, best, excluded)

    def in_full(build: Builder) -> Value:
        head.move_before(build.anchor)
        return head.output

    build, users = Builder(head), head.output.users
    head.output.replace_uses(build.choose(build.op("aten::gt.int", best, 0), shortlisted, in_full), users)
    return True


def _head(program: Program) -> Node | None:
    """The 8-bit layer whose result is the logits, with no op after it."""
    results = program.methods["forward"].body.results[0].made_by("prim::TupleConstruct")
    head = results.inputs[0].made_by(dynamic_linear.LINEAR) if results else None
    if head is None or head.output.users != [results]:
        return None
    is_bare = (head.const("activation"), head.const("gated"), head.const("residual")) == ("none", False, None)
    state = program.state[head.arg("packed").node.inputs[0].node.attrs["path"]]
    # A pack of 4 bits is made from one more argument.
    return head if is_bare and len(holders.state_of(state)) == 4 else None


def _hold_nibbles(program: Program, path: str) -> None:
    """Replace the holder of a pack, which a tied embedding reads too."""
    program.state[path] = slot = holders.instance_of(PackedHead, holders.state_of(program.state[path]))
    for node in program.walk():
        if node.kind == GET_STATE and node.attrs["path"] == path:
            node.output.type = slot.type
