"""What a quantized model says about itself."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from torch.jit import ScriptModule

from ..passes.errors import ModelError
from ..passes.program import manifest
from ..passes.quant import stored
from ..passes.quant.plan import Plan
from ..passes.quant.request import Scheme
from .reasons import gist, merged

_MOST_REASONS = 4


def plan_of(model: ScriptModule) -> Plan:
    stage = manifest.stage_of(model)
    if stage is manifest.Stage.FLOAT:
        return Plan()
    if stage is not manifest.Stage.QUANTIZED:
        raise ModelError("This model was not quantized by jitquant, so it carries no plan.")
    return stored.read_plan(manifest.read(model)["plan"])


def summarize(plan: Plan) -> list[str]:
    """A few lines: what was quantized, and the most common reasons why layers with weights were not."""
    reasons = _float_reasons(plan)
    if len(set(reasons)) <= _MOST_REASONS:
        return _totals(plan) + float_lines(reasons)
    alike = defaultdict(list)
    for reason in reasons:
        alike[gist(reason, plan.decisions)].append(reason)
    groups = sorted(alike.values(), key=len, reverse=True)
    lines = [_float_line(len(group), merged(group)) for group in groups[:_MOST_REASONS]]
    if others := sum(map(len, groups[_MOST_REASONS:])):
        lines.append(f"{others} layer(s) stay in float for other reasons, which `jitquant inspect` gives")
    return _totals(plan) + lines


def summarize_in_full(plan: Plan) -> list[str]:
    """As ``summarize``, with a line for every reason."""
    return _totals(plan) + float_lines(_float_reasons(plan))


def float_lines(reasons: Sequence[str]) -> list[str]:
    """A line for each distinct reason, given that of every layer that stays in float."""
    return [_float_line(count, reason) for reason, count in Counter(reasons).most_common()]


def _float_line(count: int, reason: str) -> str:
    return f"{count} layer(s) stay in float: {reason}"


def _float_reasons(plan: Plan) -> list[str]:
    return [d.reason for d in plan.decisions.values() if d.scheme is Scheme.FLOAT and d.weight_bytes]


def _totals(plan: Plan) -> list[str]:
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
    return lines
