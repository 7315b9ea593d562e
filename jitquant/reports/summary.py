"""What a quantized model says about itself."""

from collections import Counter

from torch.jit import ScriptModule

from ..passes.errors import ModelError
from ..passes.program import manifest
from ..passes.quant import stored
from ..passes.quant.plan import Plan
from ..passes.quant.request import Scheme


def plan_of(model: ScriptModule) -> Plan:
    stage = manifest.stage_of(model)
    if stage is manifest.Stage.FLOAT:
        return Plan()
    if stage is not manifest.Stage.QUANTIZED:
        raise ModelError("This model was not quantized by jitquant, so it carries no plan.")
    return stored.read_plan(manifest.read(model)["plan"])


def summarize(plan: Plan) -> list[str]:
    """A few lines: what was quantized, and why layers with weights were not."""
    counts = Counter(decision.scheme for decision in plan.quantized())
    lines = [
        ", ".join(f"{count} {scheme}" for scheme, count in counts.items()) + " ops"
        if counts
        else "no op was quantized"
    ]
    for measure, label in (("macs", "multiply-adds"), ("weight_bytes", "weight bytes")):
        if (share := plan.quantized_share(measure)) is not None:
            lines[0] += f"; {share:.0%} of {label}"
    if narrow := sum(1 for d in plan.quantized() if d.weight_format and d.weight_format.fitted):
        lines.append(f"{narrow} layer(s) have 4-bit weights")
    if plan.repair:
        lines.append(plan.repair)
    left = Counter(d.reason for d in plan.decisions.values() if d.scheme is Scheme.FLOAT and d.weight_bytes)
    return lines + [f"{count} layer(s) stay in float: {reason}" for reason, count in left.most_common()]
