"""Reads a quantized model's plan, and sums it up."""

from collections import Counter, defaultdict

from torch.jit import ScriptModule

from ..passes.errors import ModelError
from ..passes.program import manifest
from ..passes.quant import stored
from ..passes.quant.plan import Plan
from ..passes.quant.precision import Scheme
from .reason_groups import group_key, merged

_MAX_REASONS = 4


def plan_of(model: ScriptModule) -> Plan:
    kind = manifest.kind_of(model)
    if kind is manifest.ModelKind.FLOAT:
        return Plan()
    if kind is not manifest.ModelKind.QUANTIZED:
        raise ModelError("This model was not quantized by jitquant, so it carries no plan.")
    return stored.read_plan(manifest.read(model)["plan"])


def summarize(plan: Plan, most_reasons: int | None = _MAX_REASONS) -> list[str]:
    """A few lines: what was quantized, and the most common reasons why layers with weights were not."""
    alike = defaultdict(list)
    for decision in plan.decisions.values():
        if decision.scheme is Scheme.FLOAT and decision.weight_bytes:
            alike[group_key(decision.reason)].append(decision.reason)
    groups = sorted(alike.values(), key=len, reverse=True)
    shown = groups[:most_reasons]
    lines = [f"{len(group)} layer(s) stay in float: {merged(group)}" for group in shown]
    if others := sum(map(len, groups[len(shown) :])):
        lines.append(f"{others} layer(s) stay in float for other reasons, which `jitquant inspect` gives")
    return totals(plan) + lines


def totals(plan: Plan) -> list[str]:
    counts = Counter(decision.scheme for decision in plan.quantized())
    listed = ", ".join(f"{count} {scheme}" for scheme, count in counts.items())
    lines = [f"{listed} ops" if counts else "no op was quantized"]
    for measure, label in (("macs", "multiply-adds"), ("weight_bytes", "weight bytes")):
        if (share := plan.quantized_share(measure)) is not None:
            lines[0] += f"; {share:.0%} of {label}"
    if low_bit := sum(1 for d in plan.quantized() if d.weight_format and d.weight_format.searched):
        lines.append(f"{low_bit} layer(s) have 4-bit weights")
    if plan.repair:
        lines.append(plan.repair)
    return lines + plan.batching
