"""Makes a caller's gradient through a quantized op an error, where it would be partial or missing.

    return %y          %barrier = heaviside(a view of %x with no elements)
                       %z = If(requires_grad(%barrier)):
                         then: %y, tied to %barrier
                         else: %y
                       return %z

No gradient passes through a quantized op. Torch has no derivative for ``heaviside``, so it raises at once
if ``%x`` has a forward-mode tangent, and later if a backward pass reaches it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..analysis import effects
from ..analysis.flow import Flow, bases, is_differentiable
from ..ir import Block, Builder, Node, Value, types
from ..ir.graph import GET_STATE, SET_STATE
from ..program import Program


def guard_gradients(program: Program) -> bool:
    """Make differentiation through a quantized op raise, rather than leave that op's part out."""
    nodes, decisions = program.named_nodes(), program.plan.quantized()
    quantized = {nodes[name] for decision in decisions for name in (decision.name, *decision.fused)}
    quantized |= {nodes[decision.name] for decision in program.plan.with_float_kernels()}
    if not quantized:
        return False
    guard = _Guard(program, quantized)
    # A generator's stepper guards the cache, and a barrier for each of its tensors would slow a step down.
    bodies = [
        m.body for name, m in program.methods.items() if name != "forward" or not program.settings.is_decoder
    ]
    guarded = [body for body in bodies if any(node in guard.exits for node in _users(body))]
    for body in guarded:
        guard.insert(body, None)
    return bool(guarded)


def unguarded(node: Node) -> Value | None:
    """The result that a branch guards, if it is one of this pass's."""
    if node.kind != "prim::If" or not node.inputs[0].made_by("prim::requires_grad") or len(node.outputs) != 1:
        return None
    then, otherwise = node.blocks
    is_guard = [inner.kind for inner in then][-2:] == ["aten::type_as", "aten::where"] and not list(otherwise)
    return otherwise.results[0] if is_guard else None


class _Guard:
    """``entries`` are the tensors by which a caller's gradient can reach a quantized op. ``exits`` has, for
    each node that hands tensors to the caller, those that depend on such an op."""

    def __init__(self, program: Program, quantized: set[Node]) -> None:
        flow = Flow(program)
        arguments = [x for method in program.methods.values() for x in method.body.parameters]
        variable = flow.after(arguments, is_differentiable)
        blocked = {value for value in variable if value.node in quantized}
        upstream, downstream = flow.before(blocked, is_differentiable), flow.after(blocked, is_differentiable)
        # State carries a gradient from one call to the next, so it is both an argument and a result.
        state = [value for value in variable if value.node.kind == GET_STATE]
        given = flow.after([*arguments, *state], lambda edge: _is_container(edge.source))

        self.entries = {x for x in given & upstream if x.node not in quantized and _is_entry(x, quantized)}
        switches = [node for node in program.walk() if node.kind == "aten::requires_grad_"]
        self.entries |= {node.output for node in switches if node.inputs[0] in upstream}
        self.exits: dict[Node, set[Value]] = {}
        for user, value in _uses_by_caller(program, flow, given):
            if value.is_tensor and value in downstream and user not in quantized:
                self.exits.setdefault(user, set()).add(value)

    def insert(self, block: Block, earlier: Value | None, is_carried: bool = False) -> None:
        """Guard the block's exits. ``earlier`` is the barrier for the entries before the block."""
        barrier = _Barrier(earlier)
        for node in (block.start, *block, block.end):
            for value in [x for x in dict.fromkeys(node.inputs) if x in self.exits.get(node, ())]:
                value.replace_uses(Builder(node).inline(_tied, value, barrier.before(node)), [node])
            inside = [each for inner in node.blocks for each in _users(inner)]
            if any(not self.entries.isdisjoint(each.outputs) for each in inside):
                barrier = _Barrier(self._carry(node, barrier.before(node)))
            elif any(each in self.exits for each in inside):
                for inner in node.blocks:
                    self.insert(inner, barrier.before(node))
            barrier.waiting += [value for value in node.outputs if value in self.entries]
        if is_carried:
            block.end.set_inputs([*block.results, barrier.before(block.end)])

    def _carry(self, node: Node, barrier: Value) -> Value:
        """The barrier after a branch or a loop that has entries inside."""
        if node.kind == "prim::Loop":
            (body,) = node.blocks
            node.set_inputs([*node.inputs, barrier])
            barrier = Value(types.TENSOR, body.start)
            body.parameters.append(barrier)
        for block in node.blocks:
            self.insert(block, barrier, is_carried=True)
        node.outputs.append(Value(types.TENSOR, node))
        return node.outputs[-1]


class _Barrier:
    """One barrier for all the entries so far. They are added only when it is needed, in one loop."""

    def __init__(self, value: Value | None) -> None:
        self.value = value
        self.waiting: list[Value] = []

    def before(self, node: Node) -> Value:
        build = Builder(node)
        tensors = [x if x.is_tensor else build.inline(_or_zero, x) for x in self.waiting]
        if self.value is None:
            self.value = build.inline(_barrier, tensors.pop()) if tensors else build.op("aten::zeros", [])
        if tensors:
            self.value = build.inline(_joined, self.value, tensors)
        self.waiting = []
        return self.value


def _users(block: Block) -> Iterator[Node]:
    """Every node of a block and of those inside it, with the blocks' ends."""
    yield block.end
    for node in block.walk():
        yield from (node, *(inner.end for inner in node.blocks))


def _is_container(value: Value) -> bool:
    return types.is_mutable(value.type) and not value.is_tensor


def _is_entry(value: Value, quantized: set[Node]) -> bool:
    """A tensor is guarded as it leaves its container, but a quantized op may take an optional one as is."""
    return value.is_tensor or (value.type == types.OPTIONAL_TENSOR and not quantized.isdisjoint(value.users))


def _uses_by_caller(program: Program, flow: Flow, given: set[Value]) -> Iterator[tuple[Node, Value]]:
    """Where values are returned, stored, written into what is ``given``, or put in a container that is."""
    uses = [(method.body.end, x) for method in program.methods.values() for x in method.body.results]
    for node in program.walk():
        written = effects.written_inputs(node)
        if node.kind == SET_STATE or any(not given.isdisjoint(bases(target)) for target in written):
            uses += [(node, value) for value in node.inputs if value not in written]
    yield from uses
    containers = [value for _, value in uses if _is_container(value)]
    for container in flow.before(containers, lambda edge: _is_container(edge.source)):
        yield from ((edge.node, edge.source) for edge in flow.into[container])


def _or_zero(x: Tensor | None) -> Tensor:
    return torch.zeros([]) if x is None else x


def _barrier(x: Tensor) -> Tensor:
    """A tensor with no negative element, through which no gradient of ``x`` can pass."""
    is_float = x.dtype in [torch.float, torch.double, torch.half, torch.bfloat16, torch.cfloat, torch.cdouble]
    # Only a dense tensor can have a tangent, or this view, which takes no time at any size.
    if is_float & (x.layout == torch.strided) & (not x.is_nested):
        part = torch.real(x.as_strided([0], [1]))
    elif x.requires_grad:
        part = torch.real(x.sum())
    else:
        part = torch.zeros([])
    return torch.heaviside(part, part)


def _tied(y: Tensor, barrier: Tensor) -> Tensor:
    """``y``, with a backward pass that also reaches ``barrier``."""
    if barrier.requires_grad:
        y = torch.where(barrier.sum() >= 0, y, barrier.sum().type_as(y))
    return y


def _joined(barrier: Tensor, tensors: list[Tensor]) -> Tensor:
    for x in tensors:
        barrier = _tied(barrier, _barrier(x))
    return barrier
