"""Gathers float ops into composite ops.

%1 = aten::pow(%x, 2)
%2 = aten::mean(%1, [-1], True)
%3 = aten::rsqrt(aten::add(%2, 1e-06))
%y = aten::mul(w, aten::mul(%x, %3))          %y = composite::rms_norm(%x, 1e-06, w, None)
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..analysis import effects
from ..ir import Builder, Constant, Node, Value, types
from ..ir.graph import Members
from ..ir.patterns import Found, Miss
from ..ir.rewrite_rules import RewriteRules
from ..ir.signatures import REQUIRED, Argument
from ..ops import composite_table, table, work
from ..ops.composite import Composite
from ..program import Program
from ..quant.precision import Scheme
from ..quant.request import Origin
from ..quant.statistics import OpShapes
from ..reasons import Reason
from ..simplify.noop_casts import remove_noop_casts
from .matcher import Matcher


def fuse_composites(program: Program) -> bool:
    """Gather float ops into composite ops such as attention, whether or not a target has kernels for them."""
    return fuse(program, composite_table.registered())


def fuse_for_target(program: Program) -> bool:
    """Gather float ops into the composite ops that the target has kernels for."""
    target = program.target
    if target is None or not target.lowers:
        return False
    wanted = [each for each in composite_table.registered() if (each.name, Scheme.FLOAT) in target.kernels]
    return bool(wanted) and fuse(program, wanted)


def fuse(program: Program, composites: Sequence[Composite]) -> bool:
    """Gather float ops into these composite ops."""
    program.name_nodes()
    changed = remove_noop_casts(program)
    fuser, rule_sets = _Fuser(program), {each.name: _rules(each) for each in composites}
    # Backwards, so that a pattern is tried before those that are parts of it.
    for node in reversed(list(program.walk())):
        if not node.erased:
            fuser.visit(node, rule_sets)
    program.name_nodes()
    shapes = {node.name: seen for node, seen in fuser.fused.items()}
    program.statistics = program.statistics.updated(shapes=shapes)
    return changed or bool(fuser.fused)


def _rules(composite: Composite) -> "RewriteRules[_Fuser, Node]":
    rules: RewriteRules[_Fuser, Node] = RewriteRules()
    for pattern in composite.patterns:
        rules.matching(pattern)(partial(_Fuser.fuse, composite=composite))
    return rules


class _Fuser:
    def __init__(self, program: Program) -> None:
        self.program, self.matcher = program, Matcher(program)
        self.aliases, self.order = self.matcher.aliases, self.matcher.order
        self.epilogue_owners = self.matcher.dynamic_epilogues()
        self.fused: dict[Node, OpShapes | None] = {}

    def visit(self, node: Node, rule_sets: "dict[str, RewriteRules[_Fuser, Node]]") -> None:
        nearest: list[tuple[str, Miss]] = []
        for name, rules in rule_sets.items():
            misses: list[Miss] = []
            if rules.apply(self, node, misses):
                return
            nearest += [(name, miss) for miss in misses]
        if nearest:
            name, miss = max(nearest, key=lambda named: named[1].ops)
            node.near_miss = miss.reason.within(f"not fused as {name}: ")

    def fuse(self, found: Found, composite: Composite) -> Node | Miss:
        """The composite op that has taken the place of what was found, or why none can."""
        members = self.matcher.in_order(found.nodes)
        results = [found.root.outputs[0], *(found[name] for name in composite.further_results)]
        operands = []
        for argument in composite.signature.arguments:
            value = _operand(found, argument)
            if value is None:
                # This ranks below a whole match, as commuted operands may still fit.
                reason = Reason.plain(f"its {argument.name} is no {types.show(argument.type)}")
                return Miss(reason, len(members) - 1)
            operands.append(value)
        anchor = self.insertion_point(members, results)
        if refusal := next(self.refusals(members, operands, results, anchor), None):
            return Miss(refusal, len(members))
        signature, result_types = composite.signature, [value.type for value in results]
        node = Builder(anchor, found.root).node(signature.kind, operands, result_types, signature)
        self.order[node] = self.order[anchor] - 0.5
        node.members, self.fused[node] = self.summary(members), self.shapes_of(members, operands[0])
        for old, new in zip(results, node.outputs, strict=True):
            old.replace_uses(new)
        for member in reversed(members):
            member.erase()
        return node

    def summary(self, members: list[Node]) -> Members:
        shapes = self.program.statistics.shapes
        macs = sum(work.multiply_adds(member, shapes.get(member.name)) for member in members)
        return Members(tuple(member.name for member in members if member.name), macs)

    def shapes_of(self, members: list[Node], first_operand: Value) -> OpShapes | None:
        """What calibration would have seen of the composite. It records each op's first input only."""
        shapes = self.program.statistics.shapes
        last = shapes.get(members[-1].name)
        if last is None:
            return None
        readers = [shapes[m.name] for m in members if m.name in shapes and m.inputs[0] is first_operand]
        if not readers:
            return replace(last, input_shape=())
        first = readers[0]
        return replace(last, input_shape=first.input_shape, input_is_broadcast=first.input_is_broadcast)

    def insertion_point(self, members: list[Node], results: list[Value]) -> Node:
        """The node before which the composite must run: its root, or an earlier user of another result."""
        users = {user for value in results for user in value.users if user not in members}
        for node in _span(members):
            if node in users or any(block in user.block.scopes() for block in node.blocks for user in users):
                return node
        return members[-1]

    def refusals(
        self, members: list[Node], operands: list[Value], results: list[Value], anchor: Node
    ) -> Iterator[Reason]:
        """The reasons why these ops cannot run as one, just before ``anchor``."""
        yield from self.matcher.refusals(members, results)
        yield from filter(None, map(self.why_kept_apart, members))
        for value in operands:
            if value.node in members or self.order.get(value.node, -1) >= self.order[anchor]:
                yield Reason("one of its results is needed before all its operands are there")
            if not isinstance(value, Constant) and any(self.is_view_of(each, value) for each in results):
                yield Reason("its result may share memory with an operand")
        if any(map(effects.has_effects, _span(members))):
            if any(self.aliases.is_written(value) for member in members for value in member.inputs):
                yield Reason("one of its tensors may be written to between its ops")

    def is_view_of(self, result: Value, operand: Value) -> bool:
        return not effects.returns_fresh_tensors(result.node) and self.aliases.may_alias(result, operand)

    def why_kept_apart(self, member: Node) -> Reason | None:
        """Why an op must stay apart: the user configured it, or it is a quantized layer or its epilogue."""
        if layer := self.epilogue_owners.get(member):
            return Reason("it ends a layer, and runs in the kernel of {op}", op=layer.name)
        request, op_def = self.program.requests.get(member.name), table.lookup(member)
        if request is None:
            return None
        is_configured = request.origin in (Origin.RULE, Origin.QCONFIG)
        if request.scheme is Scheme.FLOAT:
            return Reason("{op} is to be left as it is", op=member.name) if is_configured else None
        if op_def is None or not op_def.can_run_at(request.precision):
            return None
        target = self.program.target
        has_kernel = target is None or (op_def.name, request.scheme) in target.kernels
        if op_def.weights or (has_kernel and is_configured):
            return Reason("{op} is to be quantized", op=member.name)
        return None


def _operand(found: Found, argument: Argument) -> Value | None:
    """The value for one parameter of the body, or None if there is none of its type."""
    if argument.name not in found:
        return None if argument.default is REQUIRED else Constant(argument.default, argument.type)
    value = found[argument.name]
    if value.type.isSubtypeOf(argument.type):
        return value
    if isinstance(value, Constant) and value.type == types.INT and types.FLOAT.isSubtypeOf(argument.type):
        return Constant(float(value.data))
    return None


def _span(members: list[Node]) -> Iterator[Node]:
    """The nodes of the root's block from its first member up to the root."""
    root = members[-1]
    node = next(member for member in members if member.block is root.block)
    while node is not root:
        yield node
        node = node.next
