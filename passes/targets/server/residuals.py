"""Spares oneDNN's in-place sum the copy of a residual that is dead afterwards."""

from collections import Counter

from ...analysis import effects, liveness
from ...ir import Builder, Node, signatures
from ...program import Program

_BINARY = "onednn::qconv2d_pointwise"


def reuse_residuals(program: Program) -> bool:
    """Let a sum overwrite its residual rather than a copy, where nothing needs the residual later."""
    changed = False
    lives = liveness.Liveness(program)
    for node in program.walk():
        if node.kind != _BINARY or not node.has_arg("qaccum"):
            continue
        if (copy := node.arg("qaccum").made_by("aten::clone")) is None:
            continue
        residual, maker = copy.inputs[0], copy.inputs[0].node
        if not lives.dies_at(residual, copy, _only_reads):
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
    """Add an idle write to equal copies, which older torches would merge, as the sum is pure to them."""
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
