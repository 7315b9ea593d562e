"""Plans a trained model so that it quantizes exactly where, and as, its fake-quantizers did.

Each fake-quantizer becomes a range for the planner, and is replaced by a placeholder op that computes
nothing (or clamps, if it used fewer than 256 values). The plan is then compared with the simulation.
An op that would quantize where training did not stays float, a fake-quantizer that no kernel takes over
comes back as a float op, and the planner runs again.
"""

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
from ..quant.qparams import QMAX
from ..quant.ranges import ObservedRange, Ranges
from ..quant.request import Origin, Request
from ..quant.statistics import OpShapes, Statistics, operand_key, result_key
from ..reasons import Reason
from ..torchscript import script
from .fake_quantize_ops import PER_TENSOR, FakeQuantParams, find_fake_quantizers
from .learned_weights import Learned, LearnedWeights

_NOT_SIMULATED = "training did not simulate its rounding"
_STAYS_FLOAT = Request(Precision.FLOAT, reason=Reason(_NOT_SIMULATED))
# The planner wants to know that an op ran. No sample is at hand, so kernels get no shapes.
_ANY_SHAPES = OpShapes(torch.float32, range(1, 7), (), (), False)


class QatConversion:
    """The steps, in order, for one program whose observers are off. Simplifying passes run between them.

    Unless it ``simulates_all``, an op such as average pooling may reuse its operand's qparams with
    no fake-quantizer after it, as torch's eager mode has none there.
    """

    def __init__(self, simulates_all: bool) -> None:
        self._simulates_all = simulates_all
        self._learned = LearnedWeights()
        self._quantizers: dict[Node, FakeQuantParams] = {}

    def fold_fake_quantizers(self, program: Program) -> bool:
        """Quantize the weights as training did, and give every other fake-quantizer constant qparams."""
        for node, params in find_fake_quantizers(program).items():
            if isinstance(node.inputs[0], Constant):
                self._learned.fold(node, params)
            else:
                node.replace_with(params.emit(Builder(node), node.inputs[0]))
        return True

    def stand_in_for_roundings(self, program: Program) -> bool:
        """Replace each fake-quantizer that a kernel could take over by a placeholder."""
        self._learned.attach(program)
        for node, params in find_fake_quantizers(program).items():
            if node.kind == PER_TENSOR and params.fits_8_bits:
                self._quantizers[_placeholder(node, params)] = params
        return True

    def adopt_learned_scales(self, program: Program) -> bool:
        """Turn what was learned into requests and ranges."""
        program.name_nodes(afresh=True)
        _request(program, self._learned)
        program.statistics = Statistics(shapes=dict.fromkeys(program.named_nodes(), _ANY_SHAPES))
        program.ranges = _ranges(program, self._quantizers)
        return True

    def plan_as_trained(self, program: Program) -> bool:
        """Plan until every op quantizes where, and as, it did in training."""
        _Replanner(program, self._quantizers, self._simulates_all).run()
        program.statistics = Statistics()
        plan_around_kernels(program)
        return True


def _placeholder(quantizer: Node, params: FakeQuantParams) -> Node:
    build, x = Builder(quantizer), quantizer.inputs[0]
    if params.high - params.low == QMAX:
        result = build.op("aten::clone", x)
    else:
        limits = [float(params.scale * (q - params.zero_point)) for q in (params.low, params.high)]
        result = build.op("aten::hardtanh", x, *limits)
    quantizer.replace_with(result)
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


def _ranges(program: Program, quantizers: dict[Node, FakeQuantParams]) -> Ranges:
    ranges, aliases = Ranges(), Aliases(program)
    quantized: dict[Value, ObservedRange] = {}
    for name, node in program.named_nodes().items():
        if node in quantizers:
            qparams = quantizers[node].qparams
            observer = Learned(torch.tensor([qparams.scale]), torch.tensor([qparams.zero_point]), qparams.top)
            seen = ObservedRange(script(observer), torch.float32, finite=True)
            if not aliases.is_written(node.output):
                quantized[node.output] = seen
            if effects.only_data_user(node.inputs[0]) is node:
                ranges[result_key(node.inputs[0].node.name)] = seen
        elif op_def := table.lookup(node):
            for index, operand in enumerate(op_def.activations(node)):
                if operand in quantized:
                    ranges[operand_key(name, index)] = quantized[operand]
                    if op_def.has(Trait.KEEPS_QPARAMS):
                        quantized |= {
                            x: quantized[operand] for x in results(node) if not aliases.is_written(x)
                        }
    return ranges


def _has(node: Node, traits: Trait) -> bool:
    return table.lookup(node) is not None and table.has(node, traits)


class _Replanner:
    def __init__(
        self, program: Program, quantizers: dict[Node, FakeQuantParams], simulates_all: bool
    ) -> None:
        self.program, self.quantizers, self.simulates_all = program, quantizers, simulates_all
        self.placeholders = list(quantizers)
        self.nodes = program.named_nodes()
        self.plan = Plan()

    def run(self) -> None:
        while True:
            self.plan = make_plan(self.program, target_of(self.program), why_unseen=_NOT_SIMULATED)
            self.static = {name for d in self.plan.quantized() for name in d.ops}
            if mismatched := [d for d in self.plan.quantized() if not self.matches_training(d)]:
                for decision in mismatched:
                    self.program.requests[decision.name] = _STAYS_FLOAT
            elif lost := [node for node in self.placeholders if not self.is_taken_over(node)]:
                for node in lost:
                    self.restore(node)
            else:
                break
        aliases = Aliases(self.program)
        for node in self.placeholders:
            if node.kind == "aten::clone" and node.name in self.plan.decisions:
                if not (aliases.is_written(node.inputs[0]) or aliases.is_written(node.output)):
                    del self.plan.decisions[node.name]
                    node.replace_with(node.inputs[0])
        self.program.plan = self.plan

    def matches_training(self, decision: Decision) -> bool:
        """Whether the group's result is quantized as it was in training. Its operands then are too."""
        group = [self.nodes[name] for name in decision.ops]
        op_def, last = table.lookup(group[0]), group[-1]
        if decision.scheme is not Scheme.STATIC or decision.output is None or op_def is None:
            return False
        if any(node in self.quantizers for node in group[:-1]):
            return False
        if last not in self.quantizers and op_def.has(Trait.KEEPS_QPARAMS):
            return True
        if (quantizer := self.next_quantizer(last)) is None:
            return op_def.derive is not None and not self.simulates_all
        wanted, planned = self.quantizers[quantizer].qparams, self.plan.tensors[decision.output].qparams
        return (wanted.scale, wanted.zero_point) == (planned.scale, planned.zero_point)

    def next_quantizer(self, node: Node) -> Node | None:
        """The fake-quantizer that the whole result goes through, maybe after ops that commute with it."""
        while node not in self.quantizers:
            follower = effects.only_data_user(node.outputs[0])
            if follower is None:
                return None
            if follower not in self.quantizers and not _has(follower, Trait.KEEPS_QPARAMS | Trait.CLAMPS):
                return None
            node = follower
        return node

    def is_taken_over(self, placeholder: Node) -> bool:
        return placeholder.name in self.static or self.is_always_quantized(placeholder.output)

    def is_always_quantized(self, value: Value) -> bool:
        pending, seen = [value], set[Node]()
        while pending:
            for user in set(effects.data_users(pending.pop())) - seen:
                seen.add(user)
                if user.kind == "prim::ListConstruct":
                    pending.append(user.output)
                elif user.name not in self.static:
                    passes_on = _has(user, Trait.KEEPS_QPARAMS) and user not in self.quantizers
                    if not (passes_on and results(user)):
                        return False
                    pending += results(user)
        return True

    def restore(self, placeholder: Node) -> None:
        params = self.quantizers[placeholder]
        result = params.emit(Builder(placeholder), placeholder.inputs[0])
        placeholder.replace_with(result)
        self.placeholders.remove(placeholder)
        self.quantizers[result.node] = params
