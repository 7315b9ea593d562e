"""Finds out, for each layer that repair may ease, what noise and what time each of its rungs has."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from ..passes import Program, pipelines, run
from ..passes.choosing.candidates import higher_precisions
from ..passes.choosing.cost_model import time_under
from ..passes.ops import channel_axes
from ..passes.quant.plan import Plan
from ..passes.quant.request import IN_FLOAT, Request, Scheme
from .easing import Ladder, Rung
from .harm import Harms

Survey = Callable[[Program], Harms]
_Layers = tuple[str, ...]

# Their noise is too faint to measure.
EXACT = (Scheme.FLOAT16, Scheme.FLOAT)
# The cost model is rough, so no step is taken to be free.
_LEAST_SLOWDOWN = 1.05


def free_layers(chosen: Program, plan: Plan) -> list[_Layers]:
    """The quantized layers that no rule settles. Those that a target may merge go together."""
    nodes = chosen.named_nodes()
    siblings: dict[Hashable, list[str]] = defaultdict(list)
    for name, request in chosen.requests.items():
        if request.is_automatic and name in nodes and name in plan.decisions:
            decision = plan.decisions[plan.decisions[name].merged_into or name]
            if decision.weight_bytes and decision.scheme is not Scheme.FLOAT:
                shared = nodes[name].inputs[0] if channel_axes.is_linear(nodes[name]) else name
                siblings[shared, nodes[name].block, request.precision].append(name)
    return [tuple(names) for names in siblings.values()]


def measured_ladders(chosen: Program, plan: Plan, present: Harms, survey: Survey) -> list[Ladder]:
    """The ladders of the free layers, whose ``present`` harms are known. All climb at once to be measured."""
    nodes, prices = chosen.named_nodes(), Prices(chosen, plan)
    requests = {
        layers: [
            chosen.requests[layers[0]],
            *higher_precisions(nodes[layers[0]], chosen.requests[layers[0]], chosen),
        ]
        for layers in free_layers(chosen, plan)
    }
    harms = {(layers, 0): sum(present[name] for name in layers) for layers in requests}
    for height in range(1, max(map(len, requests.values()), default=0)):
        rungs = {layers: each[height] for layers, each in requests.items() if height < len(each)}
        harms |= {(layers, height): harm for layers, harm in _harms(chosen, rungs, survey).items()}
    ladders = []
    for layers, each in requests.items():
        kept: list[Rung] = []
        for height, request in enumerate(each):
            if (layers, height) in harms:
                least = _LEAST_SLOWDOWN * kept[-1].time if kept else 0.0
                kept.append(Rung(request, harms[layers, height], max(prices.of(layers, request), least)))
        ladders.append(Ladder(layers, tuple(kept)))
    return ladders


def _harms(chosen: Program, rungs: dict[_Layers, Request], survey: Survey) -> dict[_Layers, float]:
    """The harm of the layers on each of these rungs, but for rungs that the target refuses."""
    harms = {layers: 0.0 for layers, request in rungs.items() if request.scheme in EXACT}
    rounding = {layers: request for layers, request in rungs.items() if layers not in harms}
    if not rounding:
        return harms
    trial = chosen.copy()
    # The others need not be rounded, nor run twice.
    trial.requests = dict.fromkeys(trial.requests, IN_FLOAT)
    trial.requests |= {name: request for layers, request in rounding.items() for name in layers}
    run(trial, pipelines.PLAN)
    measured, schemes = survey(trial), {d.name: d.scheme for d in trial.plan.quantized()}
    for layers, request in rounding.items():
        if any(schemes.get(name) is request.scheme for name in layers):
            harms[layers] = sum(measured[name] for name in layers)
    return harms


class Prices:
    """The cost model's times. ``total`` is that of all layers as they are chosen."""

    def __init__(self, chosen: Program, plan: Plan) -> None:
        self.chosen, self.plan, self.nodes = chosen, plan, chosen.named_nodes()
        requests = {name: request for name, request in chosen.requests.items() if name in self.nodes}
        self.total = sum(time_under(self.nodes[name], each, chosen) for name, each in requests.items()) or 1.0
        self.weight_bytes = sum(decision.weight_bytes for decision in plan.decisions.values())

    def of(self, layers: _Layers, request: Request) -> float:
        return sum(
            time_under(self.nodes[name], request, self.chosen) or self.by_size(name, request)
            for name in layers
        )

    def by_size(self, name: str, request: Request) -> float:
        """A table or a recurrent layer has no estimate, and pays with its share of the model's size."""
        growth = 4 if request.scheme in EXACT else 1
        return self.total * growth * self.plan.decisions[name].weight_bytes / self.weight_bytes
