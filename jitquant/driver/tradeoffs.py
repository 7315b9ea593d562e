"""What each layer would gain and cost at each higher precision, and the best order of those steps."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..passes import Program, pipelines, run
from ..passes.choosing.candidates import higher_precisions
from ..passes.choosing.cost_model import time_under
from ..passes.ops import channel_axes
from ..passes.quant.plan import Plan
from ..passes.quant.precision import Scheme
from ..passes.quant.request import IN_FLOAT, Request

Layers = tuple[str, ...]
# Gives each quantized layer's noise at the outputs of a planned program.
Analysis = Callable[[Program], Mapping[str, float]]

# Their noise is too small to measure.
EXACT = (Scheme.FLOAT16, Scheme.FLOAT)
# The cost model is rough, so no step is taken to be free.
_MIN_SLOWDOWN = 1.05


@dataclass(frozen=True)
class Choice:
    """One precision for some layers, with their noise and their cost at it."""

    request: Request
    noise: float
    cost: float


# For each set of layers that are raised together: the present choice, and then ever dearer ones.
Choices = Mapping[Layers, Sequence[Choice]]


@dataclass(frozen=True)
class Step:
    """``layers`` go to ``choice``. ``noise`` and ``cost`` are the whole model's, after all steps so far."""

    layers: Layers
    choice: Choice
    noise: float
    cost: float


def steps(choices: Choices, noise: float, cost: float, may_skip: bool = True) -> Iterator[Step]:
    """The steps that lower the noise of a model, those that remove most for their cost first.

    A step may skip precisions. Unless ``may_skip``, those that lower the noise are steps of their own, just
    before it. No layer goes past 8 bits until all have reached them.
    """
    groups = list(choices)

    def best_move(index: int, start: int) -> list[tuple[bool, float, int, int, int]]:
        own = choices[groups[index]]
        old, is_wide = own[start], own[start].request.bits == 8
        ends = [end for end in range(start + 1, len(own)) if own[end].noise < old.noise] if is_wide else [1]
        gradients = {end: (own[end].noise - old.noise) / (own[end].cost - old.cost) for end in ends}
        return sorted((is_wide, gradient, index, start, end) for end, gradient in gradients.items())[:1]

    queue = [move for index in range(len(groups)) for move in best_move(index, 0)]
    heapq.heapify(queue)
    while queue:
        *_, index, start, end = heapq.heappop(queue)
        old, *between, last = choices[groups[index]][start : end + 1]
        for new in (*(() if may_skip else between), last):
            if new is last or new.noise < old.noise:
                noise, cost = max(noise - old.noise + new.noise, 1e-9 * noise), cost + new.cost - old.cost
                yield Step(groups[index], new, noise, cost)
                old = new
        for move in best_move(index, end):
            heapq.heappush(queue, move)


def steps_to_float(choices: Choices, taken: Sequence[Step], noise: float, cost: float) -> Iterator[Step]:
    """The steps that bring every layer to float after those ``taken``, the cheapest first."""
    reached = {layers: each[0] for layers, each in choices.items()} | {
        step.layers: step.choice for step in taken
    }
    if taken:
        noise, cost = taken[-1].noise, taken[-1].cost
    for layers in sorted(choices, key=lambda layers: choices[layers][-1].cost - reached[layers].cost):
        if reached[layers] is not (last := choices[layers][-1]):
            cost += last.cost - reached[layers].cost
            yield Step(layers, last, noise, cost)


def free_layers(chosen: Program, plan: Plan) -> list[Layers]:
    """The quantized layers that no rule fixes. Those that a target may merge go together."""
    nodes = chosen.named_nodes()
    siblings: dict[Hashable, list[str]] = defaultdict(list)
    for name, request in chosen.requests.items():
        if request.is_automatic and name in nodes and name in plan.decisions:
            decision = plan.decisions[plan.decisions[name].merged_into or name]
            if decision.weight_bytes and decision.scheme is not Scheme.FLOAT:
                shared = nodes[name].inputs[0] if channel_axes.is_linear(nodes[name]) else name
                siblings[shared, nodes[name].block, request.precision, request.bits].append(name)
    return [tuple(names) for names in siblings.values()]


def measured_choices(chosen: Program, plan: Plan, present: Mapping[str, float], analyze: Analysis) -> Choices:
    """The choices of the free layers, whose ``present`` noise is known. All are measured at once."""
    nodes, times = chosen.named_nodes(), Times(chosen, plan)
    choices, higher = {}, {}
    for layers in free_layers(chosen, plan):
        request = chosen.requests[layers[0]]
        choices[layers] = [Choice(request, sum(present[name] for name in layers), times.of(layers, request))]
        higher[layers] = higher_precisions(nodes[layers[0]], request, chosen)
    for height in range(max(map(len, higher.values()), default=0)):
        requests = {layers: each[height] for layers, each in higher.items() if height < len(each)}
        for layers, noise in _noises(chosen, requests, analyze).items():
            time = max(times.of(layers, requests[layers]), _MIN_SLOWDOWN * choices[layers][-1].cost)
            choices[layers].append(Choice(requests[layers], noise, time))
    return choices


def _noises(chosen: Program, requests: Mapping[Layers, Request], analyze: Analysis) -> dict[Layers, float]:
    """The noise of the layers under each of these requests, but for those that the target refuses."""
    noises = {layers: 0.0 for layers, request in requests.items() if request.scheme in EXACT}
    quantized = {layers: request for layers, request in requests.items() if layers not in noises}
    if not quantized:
        return noises
    program = chosen.copy()
    # The other ops need not be quantized, nor run twice.
    program.requests = dict.fromkeys(program.requests, IN_FLOAT)
    program.requests |= {name: request for layers, request in quantized.items() for name in layers}
    run(program, pipelines.PLAN)
    measured, schemes = analyze(program), {d.name: d.scheme for d in program.plan.quantized()}
    for layers, request in quantized.items():
        if any(schemes.get(name) is request.scheme for name in layers):
            noises[layers] = sum(measured[name] for name in layers)
    return noises


class Times:
    """The cost model's estimates. ``total`` is the time of all layers as they are chosen."""

    def __init__(self, chosen: Program, plan: Plan) -> None:
        self.chosen, self.plan, self.nodes = chosen, plan, chosen.named_nodes()
        requests = {name: request for name, request in chosen.requests.items() if name in self.nodes}
        self.total = sum(time_under(self.nodes[name], each, chosen) for name, each in requests.items()) or 1.0
        self.weight_bytes = sum(decision.weight_bytes for decision in plan.decisions.values())

    def of(self, layers: Layers, request: Request) -> float:
        return sum(
            time_under(self.nodes[name], request, self.chosen) or self._by_size(name, request)
            for name in layers
        )

    def _by_size(self, name: str, request: Request) -> float:
        """A table or a recurrent layer has no estimate, and pays with its share of the model's size."""
        growth = 4 if request.scheme in EXACT else 1
        return self.total * growth * self.plan.decisions[name].weight_bytes / self.weight_bytes
