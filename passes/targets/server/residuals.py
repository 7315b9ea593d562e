"""Spares oneDNN's in-place sum the copy of a residual that is dead afterwards."""

from collections import defaultdict

from ...analysis import effects, liveness
from ...ir import Builder, Node, Value, signatures
from ...program import Program

_BINARY = "onednn::qconv2d_pointwise"


def reuse_residuals(program: Program) -> bool:
    """Let a sum overwrite its residual rather than a copy, where nothing needs the residual later."""
    changed, lives = False, liveness.Liveness(program)
    copied: dict[Value, list[Node]] = defaultdict(list)
    for node in program.walk():
        is_sum = node.kind == _BINARY and node.has_arg("qaccum")
        if not is_sum or (copy := node.arg("qaccum").made_by("aten::clone")) is None:
            continue
        residual, producer = copy.inputs[0], copy.inputs[0].node
        is_dead = lives.dies_at(residual, copy, _only_reads)
        if is_dead and producer.kind.startswith("onednn::"):
            copy.replace_with(residual)
            changed = True
        elif is_dead and producer.kind in ("aten::maximum", "aten::cat"):
            # These give new tensors too, but not always channels-last ones.
            copy.kind, copy.signature = "aten::contiguous", signatures.find("aten::contiguous")
            changed = True
        else:
            copied[residual].append(node)
    # In the older torches that can load a result, the sum's schema hides its write. They would merge equal
    # copies, but for a no-op write to each.
    for node in (node for sums in copied.values() if len(sums) > 1 for node in sums):
        node.set_arg("qaccum", Builder(node).op("aten::requires_grad_", node.arg("qaccum"), False))
        changed = True
    return changed


def _only_reads(user: Node) -> bool:
    # A cast of uint8 to float copies, though its schema allows it not to.
    return effects.returns_fresh_tensors(user) or user.kind == "aten::to"
