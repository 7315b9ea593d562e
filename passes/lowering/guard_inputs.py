"""Refuses input that an 8-bit kernel would turn into plausible numbers, or crash on.

    %y = aten::conv2d(%x, ...)        If(not isfinite(sum(%x))): raise
                                      %y = aten::conv2d(%x, ...)

No 8-bit value stands for NaN or infinity. So a tensor that may hold the caller's is checked where it is first
quantized, and later ops need no check. A layer with a range for each row or sample needs none either,
if it gives floats: it passes NaN on. Ops under a qconfig are left as torch's own quantizer leaves them.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

from ..analysis.aliasing import Aliases
from ..analysis.flow import Edge, Flow, is_index
from ..backend import input_checks
from ..ir import Block, Builder, Node, Value
from ..planning.passes import target_of
from ..program import Program
from ..quant.plan import Decision
from ..quant.precision import Precision, Scheme
from ..range_analysis.input_scale import arguments

_Use = tuple[Node, Value]


def guard_inputs(program: Program) -> bool:
    """Raise on a tensor that is not on the CPU, and on NaN or infinity that quantization would hide."""
    nodes, target = program.named_nodes(), target_of(program)
    quantized = {nodes[decision.name]: decision for decision in program.plan.quantized()}
    automatic = [node for node in quantized if not program.requests[node.name].from_qconfig]
    # Kernels on plain bytes are not picked by their input's device, so torch does not check it for them.
    unchecked = list(quantized) if target.conversions else automatic
    if not unchecked:
        return False
    flow, aliases = Flow(program), Aliases(program)
    elsewhere = _uses(unchecked, _on_callers_device(program, flow, set(quantized))) if target.lowers else []
    hiding = [node for node in automatic if _hides_nan(quantized[node])]
    if target.conversions:
        # A check on a convolution's floats would keep the next kernel from having it quantize them.
        before = flow.before(node.inputs[0] for node in hiding if node.block.owner is None)
        passing = (node for node in automatic if quantized[node].precision is Precision.PER_SAMPLE)
        hiding = sorted({*hiding, *(node for node in passing if node.output in before)}, key=automatic.index)
    not_finite = _unchecked_operands(hiding, program, flow, aliases)
    _insert(input_checks.check_device, elsewhere, aliases)
    _insert(input_checks.check_finite, not_finite, aliases)
    return bool(elsewhere or not_finite)


def _hides_nan(decision: Decision) -> bool:
    if decision.scheme is Scheme.DYNAMIC:
        return not decision.precision.is_per_row or decision.output is not None
    return decision.scheme is Scheme.STATIC


def _unchecked_operands(quantizing: list[Node], program: Program, flow: Flow, aliases: Aliases) -> list[_Use]:
    """The operands of these ops that may hold the caller's NaN."""
    ends = set(quantizing)

    def reached(checked: set[Value]) -> list[_Use]:
        def passes_nan(edge: Edge) -> bool:
            return not (edge.node in ends or edge.source in checked or is_index(edge.source, edge.node))

        return _uses(quantizing, flow.after(arguments(program), passes_nan))

    # A tensor that is checked outside any branch needs no check on its other paths.
    always = {x for node, x in reached(set()) if node.block.owner is None and not aliases.is_written(x)}
    return reached(always)


def _on_callers_device(program: Program, flow: Flow, quantized: set[Node]) -> set[Value]:
    """The values that no kernel's result has gone into. An op that mixed two devices would raise itself."""
    on_cpu = flow.after(value for node in quantized for value in node.outputs)

    def keeps_device(edge: Edge) -> bool:
        is_plumbing = edge.node.kind.startswith("prim::")
        return edge.node not in quantized and (is_plumbing or on_cpu.isdisjoint(edge.node.inputs))

    return flow.after(arguments(program), keeps_device)


def _uses(nodes: list[Node], values: set[Value]) -> list[_Use]:
    return [(node, x) for node in nodes for x in _float_operands(node) if x in values]


def _float_operands(node: Node) -> Iterator[Value]:
    for value in node.inputs:
        listed = value.made_by("prim::ListConstruct")
        if not is_index(value, node):
            yield from (x for x in (listed.inputs if listed else [value]) if x.is_tensor)


def _insert(check: Callable[[Tensor], None], uses: list[_Use], aliases: Aliases) -> None:
    checked: set[tuple[Value, Block]] = set()
    for node, x in uses:
        if aliases.is_written(x) or checked.isdisjoint((x, block) for block in node.block.scopes()):
            Builder(node).inline(check, x)
            checked.add((x, node.block))
