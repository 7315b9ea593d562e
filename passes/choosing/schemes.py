"""Narrows automatic requests down to a scheme that suits each op."""

import math
from dataclasses import replace

from torch import Tensor

from ..ir import Node
from ..ops import channel_axes, table
from ..program import Program
from ..quant.evidence import operand_key
from ..quant.qparams import LEVELS
from ..quant.request import Request, Scheme
from .without_data import range_samples

# One range for all inputs has to leave a linear layer's input this clean, in decibels.
_STATIC_SQNR = 40.0


def choose_schemes(program: Program) -> bool:
    """Pick static, dynamic, dynamic per row or float for each op, from the graph and its statistics."""
    changed = range_samples(program)
    for node in program.walk():
        request, entry = program.requests.get(node.name), table.lookup(node)
        if request is None or entry is None or not request.is_automatic:
            continue
        if entry.better_in_float and request.scheme is Scheme.STATIC:
            program.requests[node.name] = replace(request, scheme=Scheme.FLOAT, reason=entry.better_in_float)
        elif channel_axes.is_dynamic_linear(node) and not entry.refusal(node):
            program.requests[node.name] = _for_linear(node, request, program)
        changed |= program.requests[node.name] != request
    return changed


def _for_linear(node: Node, request: Request, program: Program) -> Request:
    run = program.evidence.runs.get(node.name)
    # Whatever calibration saw, a batch may hold a loud sample, which must not set the others' range.
    dynamic = replace(request, scheme=Scheme.DYNAMIC, per_row=True)
    if program.target is not None and program.target.takes_rows("linear", Scheme.DYNAMIC):
        return dynamic
    if run is None:
        return replace(dynamic, reason="calibration never ran it") if program.evidence.calibrated else dynamic
    if (sqnr := static_sqnr(node, program)) is None:
        return request if request.scheme is Scheme.STATIC else dynamic
    if sqnr < _STATIC_SQNR:
        return replace(dynamic, reason=f"one range for all inputs would leave only {sqnr:.0f} dB")
    return request


def static_sqnr(node: Node, program: Program, factor: Tensor | None = None) -> float | None:
    """The input's power over its rounding noise, with each channel weighed by the weights that read it.

    With a smoothing ``factor``, it is what that would leave.
    """
    profile = program.evidence.profiles.get(operand_key(node.name, 0))
    if profile is None:
        return None
    energy = node.const("weight").detach().float().square().sum(0)
    if factor is not None:
        profile, energy = profile.scaled(factor.reciprocal()), energy * factor.square()
    low, high = profile.limits
    signal, noise = (
        float((profile.power * energy).sum()),
        ((high - low) / LEVELS) ** 2 / 12 * float(energy.sum()),
    )
    return 10 * math.log10(signal / noise) if signal > 0 and noise > 0 else None
