"""Decides, op by op in program order, what is quantized and how.

Before calibration, the planner assumes that every request can be met, and its plan says what to observe.
Afterwards it uses the statistics, and avoids the cases that the target does not support.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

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
    planner.drop_unused_quantization()
    return planner.plan


class _Refusal(Exception):
    """Why a scheme cannot be used. After a ``final`` refusal no other scheme is tried."""

    def __init__(self, reason: Reason | str, final: bool = False) -> None:
        self.reason, self.final = Reason.plain(reason) if isinstance(reason, str) else reason, final


@dataclass
class _Fusion:
    """An op and its epilogue while they are being planned, with the quantized tensors that they would add."""

    node: Node
    op_def: Op
    request: Request
    epilogue: Sequence[Node] = ()
    operands: list[Value] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    output: str | None = None
    tensors: dict[str, QuantizedTensor] = field(default_factory=dict)

    @property
    def last(self) -> Node:
        return self.epilogue[-1] if self.epilogue else self.node


class _Planner:
    def __init__(self, program: Program, target: Target, before_calibration: bool, why_unseen: str) -> None:
        self.program, self.target = program, target
        self.before_calibration, self.why_unseen = before_calibration, why_unseen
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
                self.commit(self.best_fusion(node, op_def, attempt), decision)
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

    def best_fusion(self, node: Node, op_def: Op, request: Request) -> _Fusion:
        """The longest fusion that the target can run. The lone op comes last, and may be refused."""
        scheme = request.scheme
        kernel = self.target.kernels.get((op_def.name, scheme))
        if kernel is None:
            raise _Refusal(f"the {self.target.name} target has no {scheme} kernel for it")
        if op_def.weights and (reason := self.target.format_refusal(op_def.name, request)):
            raise _Refusal(reason)
        request = self.target.adapted(op_def.name, request)
        if scheme is Scheme.DYNAMIC:
            if fusion := self.dynamic_with_quantized_output(node, op_def, request, kernel):
                return fusion
            if epilogue := next(self.matcher.float_epilogues(node, kernel, request, self.absorbed), None):
                return self.complete(_Fusion(node, op_def, request, epilogue), kernel)
        if kernel.gives_levels:
            return self.complete(_Fusion(node, op_def, request), kernel)
        # What a clamp cuts off need not be represented, so its result is the one to observe.
        clamps = [("clamp",)] if self.before_calibration and kernel.tails and not request.from_qconfig else []
        for epilogue in self.matcher.quantized_epilogues(node, [*kernel.tails, *clamps], self.absorbed):
            if request.precision is Precision.STATIC_WITH_FALLBACK and not all(map(is_unary, epilogue)):
                continue
            with contextlib.suppress(_Refusal):
                return self.complete(_Fusion(node, op_def, request, epilogue), kernel)
        return self.complete(_Fusion(node, op_def, request), kernel)

    def dynamic_with_quantized_output(
        self, node: Node, op_def: Op, request: Request, kernel: Kernel
    ) -> _Fusion | None:
        """A dynamic layer that quantizes its result as a static one does, if only static layers read it."""
        if not kernel.gives_levels or node.output not in self.before_static_layers:
            return None
        for epilogue in (*self.matcher.quantized_epilogues(node, kernel.tails, self.absorbed), []):
            with contextlib.suppress(_Refusal):
                fusion = _Fusion(node, op_def, request, epilogue)
                self.find_output(fusion, kernel)
                return self.complete(fusion, kernel) if fusion.output else None
        return None

    @functools.cached_property
    def before_static_layers(self) -> set[Value]:
        return values_before_static_layers(self.program)

    def complete(self, fusion: _Fusion, kernel: Kernel) -> _Fusion:
        """Find the quantized operands and result, and raise if the kernel refuses them."""
        if fusion.request.scheme is Scheme.STATIC:
            self.find_inputs(fusion, kernel)
            self.find_output(fusion, kernel)
        if not self.before_calibration:
            node = fusion.node
            candidate = Candidate(
                node,
                fusion.request,
                fusion.epilogue,
                [self.tensor(fusion, key).qparams for key in fusion.inputs],
                self.tensor(fusion, fusion.output).qparams if fusion.output else None,
                self.facts.rank(node.inputs[0], node),
                self.shapes.get(node.name),
                self.shapes.get(fusion.last.name),
            )
            if reason := kernel.refusal(candidate):
                raise _Refusal(reason)
        return fusion

    def tensor(self, fusion: _Fusion, key: str) -> QuantizedTensor:
        return fusion.tensors.get(key) or self.plan.tensors[key]

    def find_inputs(self, fusion: _Fusion, kernel: Kernel) -> None:
        node, worth = fusion.node, fusion.op_def.worth
        if worth is Worth.IF_ASKED:
            worth = Worth.ALWAYS if fusion.request.from_qconfig else Worth.IF_PRODUCED
        first = node.inputs[0]
        is_fixed_list = first.made_by("prim::ListConstruct") and not self.aliases.is_edited(first)
        if not (first.is_tensor or is_fixed_list):
            raise _Refusal("its list of operands is built at run time")
        for index, value in enumerate(fusion.op_def.activations(node)):
            key = self.available(value, node, worth)
            if key is None and worth is Worth.ALWAYS:
                key = operand_key(node.name, index)
                fusion.tensors[key] = self.observed(self.program.ranges.get(key), node)
                if not self.range_holds(fusion.tensors[key], value):
                    raise _Refusal("an op before it leaves the range that calibration recorded")
            if key is None and self.can_join(value, fusion):
                key = result_key(fusion.last.name)
            if key is None:
                raise _Refusal(_FLOAT_INPUT)
            fusion.operands.append(value)
            fusion.inputs.append(key)
        if not fusion.inputs:
            raise _Refusal("it has no operands")
        for previous, follower in zip((node, *fusion.epilogue), fusion.epilogue, strict=False):
            operands = table.describe(follower).activations(follower)
            for value in (x for x in operands if x is not previous.outputs[0]):
                key = self.available(value, follower, Worth.IF_AVAILABLE)
                if kernel.mixes_operands and value is first and not self.aliases.is_written(value):
                    key = fusion.inputs[0]
                if key is None:
                    raise _Refusal("the other operand is in float")
                fusion.operands.append(value)
                fusion.inputs.append(key)

    def can_join(self, value: Value, fusion: _Fusion) -> bool:
        """Whether a float operand among a concatenation's 8-bit ones can be quantized to its range."""
        if fusion.op_def.name != "cat" or fusion.request.from_qconfig:
            return False
        shapes = [self.shapes.get(name) for name in (value.node.name, fusion.node.name)]
        has_one_dtype = all(shapes) and len({each.dtype for each in shapes if each}) == 1
        operands = fusion.op_def.activations(fusion.node)
        return (self.before_calibration or has_one_dtype) and any(x in self.produced for x in operands)

    def available(self, value: Value, user: Node, worth: Worth) -> str | None:
        """The key of a quantized form of ``value`` that ``user`` can reach."""
        if value in self.produced or worth is Worth.IF_PRODUCED:
            return self.produced.get(value)
        reachable = (self.converted.get((value, block)) for block in user.block.scopes())
        return next((key for key in reachable if key), None)

    def find_output(self, fusion: _Fusion, kernel: Kernel) -> None:
        last, derive = fusion.last, fusion.op_def.derive
        if not results(last):
            raise _Refusal("its list of results is used whole")
        if not effects.returns_fresh_tensors(last) and any(map(self.aliases.is_written, results(last))):
            raise _Refusal("its result is a view that is written to")
        if derive is not None and fusion.inputs[0] in self.per_channel:
            raise _Refusal("its input has a scale per channel")
        requests = (self.program.requests.get(op.name, _NOT_ASKED) for op in (fusion.node, *fusion.epilogue))
        if reason := next((request.float_output for request in requests if request.float_output), None):
            # On the reference target any layer can give floats.
            is_reference = not self.target.has_kernels and fusion.op_def.weights
            if fusion.request.from_qconfig or not (is_reference or self.can_give_floats(fusion, kernel)):
                raise _Refusal(reason)
            return
        if derive is shared:
            self.check_fits(fusion.node, self.tensor(fusion, fusion.inputs[0]))
            fusion.output = fusion.inputs[0]
            return
        fusion.output = result_key(last.name)
        if fusion.epilogue and (fixed := _derivation(last)) and fixed is not shared:
            before = last.inputs[0].node
            inner = self.observed(self.observation_of(before), before)
            self.check_fits(last, inner)
            fusion.tensors[fusion.output] = QuantizedTensor(fixed(last, inner.qparams), inner.dtype)
            return
        if derive is not None:
            operand = self.tensor(fusion, fusion.inputs[0])
            self.check_fits(fusion.node, operand)
            fusion.tensors[fusion.output] = replace(operand, qparams=derive(fusion.node, operand.qparams))
            return
        seen = self.observation_of(last)
        if seen is None and not self.before_calibration and self.can_give_floats(fusion, kernel):
            fusion.output = None
        else:
            fusion.tensors[fusion.output] = self.observed(seen, last)
            self.check_fits(last, fusion.tensors[fusion.output])

    def can_give_floats(self, fusion: _Fusion, kernel: Kernel) -> bool:
        if not kernel.float_output or fusion.request.from_qconfig:
            return False
        if fusion.op_def.weights and len(fusion.inputs) <= 1:
            return True
        # Only a lone layer's floats are cast back, to the dtype of its weight.
        is_float32 = all(self.tensor(fusion, key).dtype == "float32" for key in fusion.inputs)
        return is_float32 and (kernel.mixes_operands or len(fusion.inputs) == 1)

    def check_fits(self, node: Node, operand: QuantizedTensor) -> None:
        if not self.fits(node, operand):
            raise _Refusal("its result does not fit the range that its kernel would give it")

    def fits(self, node: Node, operand: QuantizedTensor) -> bool:
        op_def = table.lookup(node)
        if self.before_calibration or op_def is None or op_def.refusal(node):
            return True
        return op_def.fits(node, operand.qparams)

    def range_holds(self, tensor: QuantizedTensor, value: Value) -> bool:
        """Whether a range holds for the value. It may have been observed before ops that keep qparams."""
        while _derivation(value.node) is shared:
            if not self.fits(value.node, tensor):
                return False
            value = value.node.inputs[0]
            if value.made_by("prim::ListUnpack"):
                value = value.node.inputs[0]
        return True

    def observation_of(self, node: Node) -> ObservedRange | None:
        """The range of a result, whether it was observed as a result or as another op's operand."""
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

    def commit(self, fusion: _Fusion, decision: Decision) -> None:
        request, scheme = fusion.request, fusion.request.scheme
        decision.precision, decision.inputs, decision.output = request.precision, fusion.inputs, fusion.output
        decision.weight_format = request.format if decision.weight_bytes else None
        decision.rescaled = request.rescaled
        decision.fused = [node.name for node in fusion.epilogue]
        self.absorbed.update(fusion.epilogue)
        self.plan.tensors.update(fusion.tensors)
        self.note_per_channel_tensors(fusion)
        # Other ops must not read its clipped operand, and its float path's result must not be quantized
        # needlessly.
        falls_back = request.precision is Precision.STATIC_WITH_FALLBACK
        # A value that is written to may differ at its next use, so each use quantizes it anew.
        for value, key in zip(fusion.operands, fusion.inputs, strict=True):
            is_private = falls_back or self.aliases.is_written(value)
            if key in fusion.tensors and key != fusion.output and not is_private:
                self.converted[value, fusion.node.block] = key
        if fusion.output is not None:
            for value in results(fusion.last):
                gives_floats = falls_back and value not in self.before_static_layers
                if not (gives_floats or self.aliases.is_written(value)):
                    self.produced[value] = fusion.output
            kernel = self.target.kernels[fusion.op_def.name, scheme]
            if self.can_give_floats(fusion, kernel) and not self.target.keeps_levels(fusion.last.outputs[0]):
                self.could_give_floats.append(decision)
            if kernel.incidental and fusion.request.is_automatic:
                self.incidental[decision.name] = decision

    def note_per_channel_tensors(self, fusion: _Fusion) -> None:
        own = fusion.request.activation
        last = self.program.requests.get(fusion.last.name, _NOT_ASKED).activation
        for key in fusion.tensors:
            if observer_traits.channel_axis((last or own) if key == fusion.output else own) is not None:
                self.per_channel.add(key)

    def drop_unused_quantization(self) -> None:
        if self.before_calibration:
            return
        readers = [d for d in self.plan.decisions.values() if d.name not in self.incidental]
        needed = {key for decision in readers for key in decision.inputs}
        unused = {decision.output for decision in self.could_give_floats} - needed
        for decision in self.could_give_floats:
            if decision.output in unused:
                decision.output = None
        for decision in self.incidental.values():
            if decision.output in unused:
                decision.precision, decision.reason = Precision.FLOAT, _FLOAT_INPUT
                decision.inputs, decision.output = [], None


def _derivation(node: Node) -> Derivation | None:
    op_def = table.lookup(node)
    return op_def.derive if op_def else None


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
