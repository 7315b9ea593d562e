"""Makes a caller's gradient through a quantized op an error, where it would be partial or missing.

    return %y          %z = If(requires_grad(%x)):
                         then: %y, tied to %x by an op that has no derivative
                         else: %y
                       return %z

No gradient passes back through a quantized op. Under qconfigs, a method in which that leaves no way from
any result to an argument is left as torch's own quantizer leaves it, with results that act as detached.
"""

import torch
from torch import Tensor

from ..analysis.flow import Edge, Flow, has_slope
from ..ir import Block, Builder, Node, Value, types
from ..program import Program

_Use = tuple[Node, Value]


def guard_gradients(program: Program) -> bool:
    """Make a backward pass through a quantized op raise, rather than leave that op's part out."""
    nodes, decisions = program.named_nodes(), program.plan.quantized()
    quantized = {nodes[name] for decision in decisions for name in (decision.name, *decision.fused)}
    quantized |= {nodes[decision.name] for decision in program.plan.with_float_kernels()}
    if not quantized:
        return False
    flow = Flow(program)
    bodies = [method.body for method in program.methods.values()]
    if decisions and all(program.requests[decision.name].literal for decision in decisions):
        bodies = [body for body in bodies if _has_a_way_round(body, flow, quantized)]
    guarded = [body for body in bodies if _guard(body, flow, quantized)]
    return bool(guarded)


def unguarded(node: Node) -> Value | None:
    """The result that a branch guards, if it is one of this pass's."""
    if node.kind != "prim::If" or not node.inputs[0].made_by("prim::requires_grad") or len(node.outputs) != 1:
        return None
    then, otherwise = node.blocks
    is_guard = any(inner.kind == "aten::heaviside" for inner in then) and not list(otherwise)
    return otherwise.results[0] if is_guard else None


def _has_a_way_round(body: Block, flow: Flow, quantized: set[Node]) -> bool:
    def is_intact(edge: Edge) -> bool:
        return has_slope(edge) and edge.node not in quantized

    return not flow.after(body.parameters, is_intact).isdisjoint(body.results)


def _guard(body: Block, flow: Flow, quantized: set[Node]) -> bool:
    variable = flow.after(body.parameters, has_slope)
    cut = {value for value in variable if value.node in quantized}
    spoilt = flow.after(cut, has_slope)
    uses = [(user, result) for user, result in _tensor_results(body, flow) if result in spoilt]
    behind = flow.before(cut, has_slope)
    nested = [x for x in _tensor_arguments(body, flow) if x in behind and x not in body.parameters]
    # A kernel need not give a result that nothing uses, such as the sizes of embedding bags.
    nested = [x for x in nested if x.users or x.node not in quantized]
    found = _collect(body, nested) if uses and nested else None
    for user, result in uses:
        culprits = flow.before(cut & flow.before([result], has_slope), has_slope)
        build, guarded = Builder(user), result
        for argument in body.parameters:
            if argument.is_tensor and argument in culprits:
                guarded = build.inline(_guarded, guarded, argument)
        if found is not None and not culprits.isdisjoint(nested):
            guarded = build.inline(_guarded_by_all, guarded, found)
        result.replace_uses(guarded, [user])
    return bool(uses)


def _tensor_arguments(body: Block, flow: Flow) -> list[Value]:
    """The tensors that a method is given, as they are or in containers, in program order."""
    given = flow.after(body.parameters, lambda edge: _is_container(edge.source))
    values = (*body.parameters, *(value for node in body.walk() for value in node.outputs))
    return [value for value in values if value in given and value.is_tensor]


def _tensor_results(body: Block, flow: Flow) -> list[_Use]:
    """Where tensors are returned, or put in a container that is."""
    containers = flow.before(filter(_is_container, body.results), lambda edge: _is_container(edge.source))
    uses = {(edge.node, edge.source) for container in containers for edge in flow.into[container]}
    uses |= {(body.end, result) for result in body.results}
    users = [user for node in body.walk() for user in (node, *(block.end for block in node.blocks))]
    ordered = dict.fromkeys((user, value) for user in (*users, body.end) for value in user.inputs)
    return [(user, value) for user, value in ordered if (user, value) in uses and value.is_tensor]


def _is_container(value: Value) -> bool:
    return types.is_mutable(value.type) and not value.is_tensor


def _collect(body: Block, tensors: list[Value]) -> Value:
    """A list that gains each tensor as it is taken out of its container, in whichever branch."""
    found = Builder(body.start.next).node("prim::ListConstruct", [], [types.list_of(types.TENSOR)]).output
    for tensor in tensors:
        Builder.after(tensor.node).inline(_note, found, tensor)
    return found


def _note(found: list[Tensor], x: Tensor) -> None:
    if x.requires_grad:
        found.append(x)


def _guarded(y: Tensor, x: Tensor) -> Tensor:
    if x.requires_grad:
        # The step is never negative, so the result is y. Torch has no derivative for heaviside.
        total = x.sum().abs()
        step = torch.heaviside(total, total)
        y = torch.where(step >= 0, y, step.type_as(y))
    return y


def _guarded_by_all(y: Tensor, found: list[Tensor]) -> Tensor:
    for x in found:
        y = _guarded(y, x)
    return y
