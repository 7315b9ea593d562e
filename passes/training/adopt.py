"""Plans a trained model so that it rounds exactly where, and as, its fake-quantizers did.

Each fake-quantizer becomes a range for the planner, and gives way to a stand-in that computes
nothing (or clamps, if it used fewer than 256 levels). The plan is then held against the simulation.
An op that would round where training did not stays float, a rounding that no kernel takes over
comes back as a float op, and the planner runs again.
"""

from dataclasses import dataclass

import torch

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..ir import Builder, Constant, Node, Value
from ..ops import table
from ..ops.definition import results
from ..ops.traits import Trait
from ..planning.passes import plan_around_kernels, target_of
from ..planning.planner import make_plan
from ..program import Program
from ..quant.plan import Decision, Plan
from ..quant.precision import Precision, Scheme
from ..quant.qparams import QMAX, QParams
from ..quant.ranges import ObservedRange, Ranges
from ..quant.request import Origin, Request
from ..quant.statistics import OpShapes, Statistics, operand_key, result_key
from ..reasons import Reason
from ..torchscript import script
from .fake_quantize_ops import PER_TENSOR, Grid, find_grids
from .learned_weights import Learned, LearnedWeights

_NOT_SIMULATED = "training did not simulate its rounding"
_STAYS_FLOAT = Request(Precision.FLOAT, reason=Reason(_NOT_SIMULATED))
# The planner wants to know that an op ran. No sample is at hand, so kernels get no shapes.
_ANY_SHAPES = OpShapes(torch.float32, range(1, 7), (), (), False)


@dataclass(frozen=True)
class _Rounding:
    grid: Grid
    qparams: QParams


class QatConversion:
    """The steps, in order, for one program whose observers are off. Simplifying passes run between them.

    Unless it ``simulates_all``, an op such as average pooling may round to its operand's grid with
    no fake-quantizer after it, as torch's eager mode has none there.
    """

    def __init__(self, simulates_all: bool) -> None:
        self._simulates_all = simulates_all
        self._learned = LearnedWeights()
        self._roundings: dict[Node, _Rounding] = {}

    def fold_fake_quantizers(self, program: Program) -> bool:
        """Round the weights as training did, and give every other fake-quantizer constant qparams."""
        for node, grid in find_grids(program).items():
            if isinstance(node.inputs[0], Constant):
                self._learned.fold(node, grid)
            else:
                node.replace_with(grid.emit(Builder(node), node.inputs[0]))
        return True

    def stand_in_for_roundings(self, program: Program) -> bool:
        """Replace each rounding that a kernel could take over by a stand-in."""
        self._learned.attach(program)
        for node, grid in find_grids(program).items():
            if node.kind == PER_TENSOR and (qparams := grid.qparams):
                self._roundings[_stand_in(node, grid)] = _Rounding(grid, qparams)
        return True

    def adopt_learned_scales(self, program: Program) -> bool:
        """Turn what was learned into requests and ranges."""
        program.name_nodes(afresh=True)
        _request(program, self._learned)
        program.statistics = Statistics(shapes=dict.fromkeys(program.named_nodes(), _ANY_SHAPES))
        program.ranges = _ranges(program, self._roundings)
        return True

    def plan_as_trained(self, program: Program) -> bool:
        """Plan until every op rounds where, and as, it did in training."""
        _Adopter(program, self._roundings, self._simulates_all).settle()
        program.statistics = Statistics()
        plan_around_kernels(program)
        return True


def _stand_in(rounding: Node, grid: Grid) -> Node:
    build, x = Builder(rounding), rounding.inputs[0]
    if grid.high - grid.low == QMAX:
        result = build.op("aten::clone", x)
    else:
        limits = [float(grid.scale * (level - grid.zero_point)) for level in (grid.low, grid.high)]
        result = build.op("aten::hardtanh", x, *limits)
    rounding.replace_with(result)
    return result.node


def _request(program: Program, learned: LearnedWeights) -> None:
    for name, node in program.named_nodes().items():
        if (op_def := table.lookup(node)) is None:
            continue
        if not op_def.weights:
            program.requests[name] = Request(Precision.STATIC, origin=Origin.QCONFIG)
        elif not table.has(node, Trait.LAYER) or node.const("weight") is ...:
            program.requests[name] = _STAYS_FLOAT
        elif isinstance(observer := learned.observer(node, op_def, target_of(program)), str):
            program.requests[name] = Request(Precision.FLOAT, reason=Reason.plain(observer))
        else:
            program.requests[name] = Request(Precision.STATIC, weight=script(observer), origin=Origin.QCONFIG)


def _ranges(program: Program, roundings: dict[Node, _Rounding]) -> Ranges:
    ranges, aliases = Ranges(), Aliases(program)
    on_grid: dict[Value, ObservedRange] = {}
    for name, node in program.named_nodes().items():
        if node in roundings:
            qparams = roundings[node].qparams
            observer = Learned(torch.tensor([qparams.scale]), torch.tensor([qparams.zero_point]), qparams.top)
            seen = ObservedRange(script(observer), torch.float32, finite=True)
            if not aliases.is_written(node.output):
                on_grid[node.output] = seen
            if effects.only_data_user(node.inputs[0]) is node:
                ranges[result_key(node.inputs[0].node.name)] = seen
        elif op_def := table.lookup(node):
            for index, operand in enumerate(op_def.activations(node)):
                if operand in on_grid:
                    ranges[operand_key(name, index)] = on_grid[operand]
                    if op_def.has(Trait.KEEPS_QPARAMS):
                        on_grid.update(
                            {r: on_grid[operand] for r in results(node) if not aliases.is_written(r)}
                        )
    return ranges


class _Adopter:
    def __init__(self, program: Program, roundings: dict[Node, _Rounding], simulates_all: bool) -> None:
        self.program, self.roundings, self.simulates_all = program, roundings, simulates_all
        self.standing = set(roundings)
        self.nodes = program.named_nodes()
        self.plan = Plan()

    def settle(self) -> None:
        while True:
            self.plan = make_plan(self.program, target_of(self.program), why_unseen=_NOT_SIMULATED)
            self.static = {name for d in self.plan.quantized() for name in (d.name, *d.fused)}
            if strays := [d for d in self.plan.quantized() if not self.is_faithful(d)]:
                for decision in strays:
                    self.program.requests[decision.name] = _STAYS_FLOAT
            elif lost := [
                node for node in self.roundings if node in self.standing and not self.is_taken_over(node)
            ]:
                for node in lost:
                    self.bring_back(node)
            else:
                break
        aliases = Aliases(self.program)
        for node in self.roundings:
            if node in self.standing and node.kind == "aten::clone" and node.name in self.plan.decisions:
                if not (aliases.is_written(node.inputs[0]) or aliases.is_written(node.output)):
                    del self.plan.decisions[node.name]
                    node.replace_with(node.inputs[0])
        self.program.plan = self.plan

    def is_faithful(self, decision: Decision) -> bool:
        """Whether the group's result is rounded as it was in training. Its operands then are too."""
        group = [self.nodes[name] for name in (decision.name, *decision.fused)]
        op_def, last = table.lookup(group[0]), group[-1]
        if decision.scheme is not Scheme.STATIC or decision.output is None or op_def is None:
            return False
        if any(node in self.roundings for node in group[:-1]):
            return False
        if last not in self.roundings and op_def.has(Trait.KEEPS_QPARAMS):
            return True
        if (rounding := self.next_rounding(last)) is None:
            return op_def.derive is not None and not self.simulates_all
        wanted, planned = self.roundings[rounding].qparams, self.plan.tensors[decision.output].qparams
        return (wanted.scale, wanted.zero_point) == (planned.scale, planned.zero_point)

    def next_rounding(self, node: Node) -> Node | None:
        """The rounding that all of the node's result goes through, maybe after ops that commute with it."""
        while node not in self.roundings:
            follower = effects.only_data_user(node.outputs[0])
            op_def = table.lookup(follower) if follower else None
            if follower is None or not (
                follower in self.roundings or (op_def and op_def.has(Trait.KEEPS_QPARAMS | Trait.CLAMPS))
            ):
                return None
            node = follower
        return node

    def is_taken_over(self, stand_in: Node) -> bool:
        return stand_in.name in self.static or self.is_always_quantized(stand_in.output)

    def is_always_quantized(self, value: Value) -> bool:
        pending, seen = [value], set[Node]()
        while pending:
            for user in set(effects.data_users(pending.pop())) - seen:
                seen.add(user)
                op_def = table.lookup(user)
                if user.kind == "prim::ListConstruct":
                    pending.append(user.output)
                elif user.name not in self.static:
                    passes_on = (
                        op_def is not None and op_def.has(Trait.KEEPS_QPARAMS) and user not in self.roundings
                    )
                    if not (passes_on and results(user)):
                        return False
                    pending += results(user)
        return True

    def bring_back(self, stand_in: Node) -> None:
        rounding = self.roundings[stand_in]
        rounded = rounding.grid.emit(Builder(stand_in), stand_in.inputs[0])
        stand_in.replace_with(rounded)
        self.standing.remove(stand_in)
        self.roundings[rounded.node] = rounding
