"""Decides, op by op in program order, what is quantized and how.

Before calibration the planner is hopeful, and its plan says what to observe. After calibration it has
the statistics and the target's traps. The cost model then asks it for a trial plan, before the final one.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..analysis import effects, gradients
from ..analysis.tensors import TensorFacts
from ..backend.deployment import show_version
from ..backend.target import Candidate, Kernel, Target
from ..ir import Block, Constant, Node, Role, Value, namespaces
from ..ops import table, work
from ..ops.definition import Derivation, Op, Worth, results, shared
from ..program import Program
from ..quant import observer_traits
from ..quant.plan import MERGED, Decision, Plan, QuantizedTensor
from ..quant.precision import Precision, Scheme
from ..quant.qparams import QParams
from ..quant.ranges import ObservedRange
from ..quant.request import Request
from ..quant.statistics import operand_key, result_key
from ..reasons import Reason
from .matcher import Matcher, is_unary
from .readers import values_before_static_layers

_CLAMPS = ("aten::relu", "aten::hardtanh", "aten::clamp")
_FLOAT_INPUT = Reason("its input is in float")
_UNKNOWN = QuantizedTensor(QParams(1.0, 0))
_NOT_ASKED = Request(Precision.FLOAT, reason=Reason("the configuration leaves it in float"))


def make_plan(
    program: Program, target: Target, before_calibration: bool = False, why_unseen: str = ""
) -> Plan:
    """``why_unseen`` says why a tensor has no range, if the ranges do not come from calibration."""
    planner = _Planner(program, target, before_calibration, why_unseen)
    for name, method in program.methods.items():
        planner.plan_method(name, method.body)
    planner.drop_needless_outputs()
    return planner.plan


class _Refusal(Exception):
    """Why a scheme cannot be used. After a ``final`` refusal no other scheme is tried."""

    def __init__(self, reason: Reason | str, final: bool = False) -> None:
        self.reason, self.final = Reason.plain(reason) if isinstance(reason, str) else reason, final


@dataclass
class _Group:
    """A decision in the making, with the sites that it would add."""

    node: Node
    op_def: Op
    request: Request
    tail: Sequence[Node] = ()
    operands: list[Value] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    output: str | None = None
    tensors: dict[str, QuantizedTensor] = field(default_factory=dict)

    @property
    def last(self) -> Node:
        return self.tail[-1] if self.tail else self.node


class _Planner:
    def __init__(self, program: Program, target: Target, before_calibration: bool, why_unseen: str) -> None:
        self.program, self.target, self.before_calibration, self.why_unseen = (
            program,
            target,
            before_calibration,
            why_unseen,
        )
        self.shapes = program.statistics.shapes
        self.matcher = Matcher(program)
        self.aliases, self.differentiated = self.matcher.aliases, self.matcher.differentiated
        self.plan = Plan(target.name, oldest_torch=show_version(target.oldest_torch))
        self.absorbed: set[Node] = set()
        self.per_channel: set[str] = set()
        self.produced: dict[Value, str] = {}
        self.converted: dict[tuple[Value, Block], str] = {}
        self.could_give_floats: list[Decision] = []
        self.incidental: dict[str, Decision] = {}

    def plan_method(self, method: str, body: Block) -> None:
        self.facts = TensorFacts(self.aliases, body.walk())
        for node in body.walk():
            if node.name and (node.role is Role.MERGED or node not in self.absorbed):
                decision = self.plan.decisions[node.name] = Decision(node.name, node.kind, node.path, method)
                decision.macs = work.multiply_adds(node, self.shapes.get(node.name))
                self.decide(node, decision)

    def decide(self, node: Node, decision: Decision) -> None:
        op_def, request = table.lookup(node), self.program.requests.get(node.name, _NOT_ASKED)
        if node.role is Role.MERGED:
            decision.merged_into, decision.reason = node.serves, Reason(MERGED, op=node.serves)
            return
        decision.reason = request.reason
        if op_def is None:
            decision.reason = Reason.plain(_why_unsupported(node))
            return
        decision.weight_bytes = sum(m.numel() * m.element_size() for m in op_def.matrices(node))
        if request.scheme is Scheme.FLOAT:
            return
        reasons = []
        for attempt in self.attempts(request, op_def):
            try:
                self.check_legal(node, op_def)
                self.commit(self.best_group(node, op_def, attempt), decision)
                break
            except _Refusal as refusal:
                reasons.append(refusal.reason)
                if refusal.final:
                    break
        if reasons or decision.scheme is Scheme.FLOAT:
            decision.reason = reasons[0] if reasons else Reason(f"it has no {request.scheme} form")

    def attempts(self, request: Request, op_def: Op) -> list[Request]:
        """The requests to try, in order. What cannot be static may still be dynamic."""
        attempts = [request]
        if request.scheme is Scheme.STATIC:
            may_rotate = not request.from_qconfig and "rotate_rows" not in self.program.settings.skipped
            rotates = may_rotate and self.target.takes_rows(op_def.name, Scheme.DYNAMIC)
            attempts.append(request.at(Precision.ROTATED if rotates else Precision.DYNAMIC))
        return [attempt for attempt in attempts if op_def.can_run_at(attempt.precision)]

    def check_legal(self, node: Node, op_def: Op) -> None:
        if node in self.differentiated:
            raise _Refusal(gradients.REASON, final=True)
        if not all(isinstance(node.arg(name), Constant) for name in op_def.weights):
            raise _Refusal("its weight is computed or changed at run time", final=True)
        for matrix in op_def.matrices(node):
            if not (matrix.is_floating_point() and matrix.layout == torch.strided and matrix.numel()):
                raise _Refusal("its weight is not a dense float tensor", final=True)
            if not all(bound.isfinite() for bound in torch.aminmax(matrix.detach())):
                raise _Refusal("its weight holds inf or NaN", final=True)
        if reason := op_def.refusal(node):
            raise _Refusal(reason, final=True)
        seen = self.program.ranges.get(operand_key(node.name, 0))
        if seen is not None and not seen.finite:
            raise _Refusal("calibration saw inf or NaN in its input", final=True)

    def best_group(self, node: Node, op_def: Op, request: Request) -> _Group:
        """The longest fusion that the target can run. The lone op comes last, and may be refused."""
        scheme = request.scheme
        kernel = self.target.kernels.get((op_def.name, scheme))
        if kernel is None:
            raise _Refusal(f"the {self.target.name} target has no {scheme} kernel for it")
        if op_def.weights and (reason := self.target.format_refusal(op_def.name, request)):
            raise _Refusal(reason)
        request = self.target.adapted(op_def.name, request)
        if scheme is Scheme.DYNAMIC and (handed_on := self.handing_on_levels(node, op_def, request, kernel)):
            return handed_on
        if scheme is Scheme.DYNAMIC and (
            tail := next(self.matcher.float_tails(node, kernel, request, self.absorbed), None)
        ):
            return self.group(_Group(node, op_def, request, tail), scheme, kernel)
        if kernel.gives_levels:
            return self.group(_Group(node, op_def, request), scheme, kernel)
        # What a clamp cuts off need not be represented, so its result is the one to observe.
        clamps = [("clamp",)] if self.before_calibration and kernel.tails and not request.from_qconfig else []
        for tail in self.matcher.quantized_epilogues(node, [*kernel.tails, *clamps], self.absorbed):
            if request.precision is Precision.STATIC_WITH_FALLBACK and not all(map(is_unary, tail)):
                continue
            try:
                return self.group(_Group(node, op_def, request, tail), scheme, kernel)
            except _Refusal:
                continue
        return self.group(_Group(node, op_def, request), scheme, kernel)

    def handing_on_levels(self, node: Node, op_def: Op, request: Request, kernel: Kernel) -> _Group | None:
        """A dynamic layer that rounds its result as a static one does, if only static layers read that."""
        if not kernel.gives_levels or node.output not in self.before_static_layers:
            return None
        for tail in (*self.matcher.quantized_epilogues(node, kernel.tails, self.absorbed), []):
            with contextlib.suppress(_Refusal):
                group = _Group(node, op_def, request, tail)
                self.find_output(group, kernel)
                return self.group(group, Scheme.DYNAMIC, kernel) if group.output else None
        return None

    @functools.cached_property
    def before_static_layers(self) -> set[Value]:
        return values_before_static_layers(self.program)

    def group(self, group: _Group, scheme: Scheme, kernel: Kernel) -> _Group:
        if scheme is Scheme.STATIC:
            self.find_inputs(group, kernel)
            self.find_output(group, kernel)
        if not self.before_calibration:
            node = group.node
            candidate = Candidate(
                node,
                group.request,
                group.tail,
                [self.site(group, key).qparams for key in group.inputs],
                self.site(group, group.output).qparams if group.output else None,
                self.facts.rank(node.inputs[0], node),
                self.shapes.get(node.name),
                self.shapes.get(group.last.name),
            )
            if reason := kernel.refusal(candidate):
                raise _Refusal(reason)
        return group

    def site(self, group: _Group, key: str) -> QuantizedTensor:
        return group.tensors.get(key) or self.plan.tensors[key]

    def find_inputs(self, group: _Group, kernel: Kernel) -> None:
        node, worth = group.node, group.op_def.worth
        if worth is Worth.IF_ASKED:
            worth = Worth.ALWAYS if group.request.from_qconfig else Worth.IF_PRODUCED
        first = node.inputs[0]
        if not first.is_tensor and (
            not first.made_by("prim::ListConstruct") or self.aliases.is_edited(first)
        ):
            raise _Refusal("its list of operands is built at run time")
        for index, value in enumerate(group.op_def.activations(node)):
            key = self.available(value, node, worth)
            if key is None and worth is Worth.ALWAYS:
                key = operand_key(node.name, index)
                group.tensors[key] = self.observed(self.program.ranges.get(key), node)
                if not self.holds(group.tensors[key], value):
                    raise _Refusal("an op before it leaves the range that calibration recorded")
            if key is None and self.can_join(value, group):
                key = result_key(group.last.name)
            if key is None:
                raise _Refusal(_FLOAT_INPUT)
            group.operands.append(value)
            group.inputs.append(key)
        if not group.inputs:
            raise _Refusal("it has no operands")
        for previous, follower in zip((node, *group.tail), group.tail, strict=False):
            for value in _side_operands(follower, previous):
                key = self.available(value, follower, Worth.IF_AVAILABLE)
                if kernel.mixes_operands and value is first and not self.aliases.is_written(value):
                    key = group.inputs[0]
                if key is None:
                    raise _Refusal("the other operand is in float")
                group.operands.append(value)
                group.inputs.append(key)

    def can_join(self, value: Value, group: _Group) -> bool:
        """Whether a float operand among a concatenation's 8-bit ones can be quantized to its range."""
        if group.op_def.name != "cat" or group.request.from_qconfig:
            return False
        shapes = [self.shapes.get(name) for name in (value.node.name, group.node.name)]
        is_alike = self.before_calibration or (
            all(shapes) and len({each.dtype for each in shapes if each}) == 1
        )
        return is_alike and any(operand in self.produced for operand in group.op_def.activations(group.node))

    def available(self, value: Value, user: Node, worth: Worth) -> str | None:
        """The site of a quantized form of ``value`` that ``user`` can reach."""
        if value in self.produced or worth is Worth.IF_PRODUCED:
            return self.produced.get(value)
        reachable = (self.converted.get((value, block)) for block in user.block.scopes())
        return next((key for key in reachable if key), None)

    def find_output(self, group: _Group, kernel: Kernel) -> None:
        last, derive = group.last, group.op_def.derive
        if not results(last):
            raise _Refusal("its list of results is used whole")
        if not effects.returns_fresh_tensors(last) and any(map(self.aliases.is_written, results(last))):
            raise _Refusal("its result is a view that is written to")
        if derive is not None and group.inputs[0] in self.per_channel:
            raise _Refusal("its input has a scale per channel")
        if reason := self.why_unrounded(group):
            if not self.can_spare_rounding(group, kernel):
                raise _Refusal(reason)
            return
        if derive is shared:
            self.check_fits(group.node, self.site(group, group.inputs[0]))
            group.output = group.inputs[0]
            return
        group.output = result_key(last.name)
        if group.tail and (fixed := _derivation(last)) and fixed is not shared:
            before = last.inputs[0].node
            inner = self.observed(self.observation_of(before), before)
            self.check_fits(last, inner)
            group.tensors[group.output] = QuantizedTensor(fixed(last, inner.qparams), inner.dtype)
            return
        if derive is not None:
            operand = self.site(group, group.inputs[0])
            self.check_fits(group.node, operand)
            group.tensors[group.output] = QuantizedTensor(derive(group.node, operand.qparams), operand.dtype)
            return
        seen = self.observation_of(last)
        if seen is None and not self.before_calibration and self.can_give_floats(group, kernel):
            group.output = None
        else:
            group.tensors[group.output] = self.observed(seen, last)
            self.check_fits(last, group.tensors[group.output])

    def why_unrounded(self, group: _Group) -> Reason | None:
        reasons = (
            self.program.requests.get(node.name, _NOT_ASKED).float_output
            for node in (group.node, *group.tail)
        )
        return next(filter(None, reasons), None)

    def can_spare_rounding(self, group: _Group, kernel: Kernel) -> bool:
        """Whether the group can give floats. On the reference target any layer can."""
        is_reference_layer = not self.target.lowers and bool(group.op_def.weights)
        return self.can_give_floats(group, kernel) or (is_reference_layer and not group.request.from_qconfig)

    def can_give_floats(self, group: _Group, kernel: Kernel) -> bool:
        if not kernel.float_output or group.request.from_qconfig:
            return False
        if group.op_def.weights and len(group.inputs) <= 1:
            return True
        # Only a lone layer's floats are cast back, to the dtype of its weight.
        is_float32 = all(self.site(group, key).dtype == "float32" for key in group.inputs)
        return is_float32 and (kernel.mixes_operands or len(group.inputs) == 1)

    def check_fits(self, node: Node, operand: QuantizedTensor) -> None:
        if not self.fits(node, operand):
            raise _Refusal("its result does not fit the range that its kernel would give it")

    def fits(self, node: Node, operand: QuantizedTensor) -> bool:
        op_def = table.lookup(node)
        if self.before_calibration or op_def is None or op_def.refusal(node):
            return True
        return op_def.fits(node, operand.qparams)

    def holds(self, site: QuantizedTensor, value: Value) -> bool:
        """Whether a range holds for the value. It may have been observed before ops that share theirs."""
        while _derivation(value.node) is shared:
            if not self.fits(value.node, site):
                return False
            value = value.node.inputs[0]
            if value.made_by("prim::ListUnpack"):
                value = value.node.inputs[0]
        return True

    def observation_of(self, node: Node) -> ObservedRange | None:
        """What was seen of a result, whether for its own sake or as another op's operand."""
        keys = [result_key(node.name), *_operand_keys(node.outputs[0])]
        if len(users := effects.data_users(node.outputs[0])) == 1 and users[0].kind in _CLAMPS:
            keys.append(result_key(users[0].name))
        if _derivation(node) is shared:
            keys.append(result_key(node.inputs[0].node.name))
        return next((self.program.ranges[k] for k in keys if k in self.program.ranges), None)

    def observed(self, seen: ObservedRange | None, node: Node) -> QuantizedTensor:
        if self.before_calibration:
            return _UNKNOWN
        if node.name not in self.shapes:
            raise _Refusal(self.why_unseen or "calibration never ran it")
        if seen is None or seen.dtype is None:
            raise _Refusal(self.why_unseen or "calibration saw no float values there")
        if not seen.finite:
            raise _Refusal("calibration saw inf or NaN there")
        return QuantizedTensor(seen.qparams, str(seen.dtype).removeprefix("torch."))

    def commit(self, group: _Group, decision: Decision) -> None:
        request, scheme = group.request, group.request.scheme
        decision.precision, decision.inputs, decision.output = request.precision, group.inputs, group.output
        decision.weight_format = request.format if decision.weight_bytes else None
        decision.rescaled = request.rescaled
        decision.fused = [node.name for node in group.tail]
        self.absorbed.update(group.tail)
        self.plan.tensors.update(group.tensors)
        self.note_per_channel_sites(group)
        # Other ops must not read its clipped operand, nor round its float path's result without need.
        falls_back = request.precision is Precision.STATIC_WITH_FALLBACK
        # A value that is written to may differ at its next use, so each use quantizes it anew.
        for value, key in zip(group.operands, group.inputs, strict=True):
            is_private = falls_back or self.aliases.is_written(value)
            if key in group.tensors and key != group.output and not is_private:
                self.converted[value, group.node.block] = key
        if group.output is not None:
            for value in results(group.last):
                gives_floats = falls_back and value not in self.before_static_layers
                if not (gives_floats or self.aliases.is_written(value)):
                    self.produced[value] = group.output
            kernel = self.target.kernels[group.op_def.name, scheme]
            if self.can_give_floats(group, kernel) and not self.target.keeps_levels(group.last.outputs[0]):
                self.could_give_floats.append(decision)
            if kernel.incidental and group.request.is_automatic:
                self.incidental[decision.name] = decision

    def note_per_channel_sites(self, group: _Group) -> None:
        own = group.request.activation
        last = self.program.requests.get(group.last.name, _NOT_ASKED).activation
        for key in group.tensors:
            if observer_traits.channel_axis((last or own) if key == group.output else own) is not None:
                self.per_channel.add(key)

    def drop_needless_outputs(self) -> None:
        if self.before_calibration:
            return
        readers = [d for d in self.plan.decisions.values() if d.name not in self.incidental]
        needed = {key for decision in readers for key in decision.inputs}
        needless = {decision.output for decision in self.could_give_floats} - needed
        for decision in self.could_give_floats:
            if decision.output in needless:
                decision.output = None
        for decision in self.incidental.values():
            if decision.output in needless:
                decision.precision, decision.reason = Precision.FLOAT, _FLOAT_INPUT
                decision.inputs, decision.output = [], None


def _derivation(node: Node) -> Derivation | None:
    op_def = table.lookup(node)
    return op_def.derive if op_def else None


def _side_operands(follower: Node, previous: Node) -> list[Value]:
    op_def = table.lookup(follower)
    assert op_def is not None
    return [value for value in op_def.activations(follower) if value is not previous.outputs[0]]


def _operand_keys(value: Value) -> Iterator[str]:
    for user in value.users:
        op_def = table.lookup(user)
        if op_def is not None and value in (operands := op_def.activations(user)):
            yield operand_key(user.name, operands.index(value))


def _why_unsupported(node: Node) -> str:
    if namespaces.is_kernel(node.kind) or "quantize" in node.kind:
        return "it belongs to an earlier quantization"
    if effects.written_inputs(node):
        return "it writes to memory that other values can see"
    return f"{node.kind} has no 8-bit form"
