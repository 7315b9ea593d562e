"""Finds the stretch of a method in which the samples of a batch do not mix."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..analysis.aliasing import Aliases
from ..analysis.flow import Flow
from ..ir import Block, Node, Value
from ..ir.data import Method
from ..ops import geometry, symbolic, table
from ..ops.symbolic import BATCH, LENGTH, Shape, Unproved
from ..ops.traits import Trait
from ..program import Program
from ..quant.plan import Plan
from ..reasons import NO_REASON, Reason
from .assumptions import Input
from .hoisting import hoist_queries
from .interpreter import Interpreter, nested, operand_of
from .scalars import Shaped

# A method with less work takes so little time that the run-time checks would show.
MIN_MULTIPLY_ADDS = 5_000_000
# A region must have this much of its method's work.
MIN_SHARE = 0.5
# Without calibration, each weight is taken to be used this often in a call.
_USES_OF_A_WEIGHT = 16
# A method with more, such as a decoder with its cache, would spend what it gains on copying them.
_MAX_INPUTS, _MAX_OUTPUTS = 16, 8
_MAX_SEEDS = 6


@dataclass
class Region:
    """The inner ``nodes`` of a copy of a method's ``body``, up to where the analysis stopped or further back.

    ``outputs`` are the tensors that later nodes read, and ``work`` counts the nodes' multiply-adds.
    It ``trims`` if masks keep trailing padding from the outputs. If it cannot, ``untrimmed`` may say why.
    """

    body: Block
    layer: Node
    facts: Interpreter
    nodes: list[Node]
    outputs: dict[Value, Shape]
    work: int
    trims: bool
    untrimmed: Reason = NO_REASON

    def gather(self) -> None:
        """Move the inner nodes together, so that all that they read from outside is computed before them."""
        for node in self.nodes[:-1]:
            node.move_before(self.nodes[-1])


def is_large(program: Program, method: Method) -> bool:
    return _work(program, list(method.body)) >= MIN_MULTIPLY_ADDS


def find_region(program: Program, name: str) -> Region | Reason:
    """A region with most of the method's work, or why there is none. The program is not changed."""
    method = replace(program.methods[name], body=program.methods[name].body.copy())
    copy = replace(program, methods={**program.methods, name: method})
    hoist_queries(method.body, Aliases(copy))
    if viewer := next((node for node in method.body.walk() if _sees_strides(node)), None):
        return Reason("{op} depends on strides", op=_label(viewer))
    return _Search(copy, method.body).best()


def units(plan: Plan) -> list[set[str]]:
    """The names of the ops in each kernel. Nothing may come between them."""
    members = [group.members for group in plan.groups] + [[name] for name in plan.decisions]
    kernels = [{op for name in names for op in plan.decisions[name].ops} for names in members]
    return [kernel for kernel in kernels if len(kernel) > 1]


def _sees_strides(node: Node) -> bool:
    """A view is no obstacle, as it becomes a reshape."""
    return table.has(node, Trait.SEES_STRIDES) and node.kind not in ("aten::view", "aten::view_as")


def _work(program: Program, nodes: list[Node]) -> int:
    decisions = program.plan.decisions
    ops = [each for node in nodes for each in nested(node) if each.name in decisions]
    if program.statistics.shapes:
        return sum(decisions[op.name].macs for op in ops)
    layers = [op for op in ops if not table.describe(op).is_embedding]
    return sum(decisions[op.name].weight_bytes // 4 for op in layers) * _USES_OF_A_WEIGHT


def _table_size(layer: Node) -> int:
    return (geometry.weight_shape(layer) or [0])[0] if table.describe(layer).is_embedding else 0


def _label(node: Node) -> str:
    return node.name or (f"{node.kind} in {node.path}" if node.path else node.kind)


class _Search:
    """Tries the inputs of the first layers as seeds, with the batch and the positions on likely axes."""

    def __init__(self, program: Program, body: Block) -> None:
        self.program, self.body, self.aliases = program, body, Aliases(program)
        self.nodes = list(body)
        self.needed = _work(program, self.nodes) * MIN_SHARE
        self.units = units(program.plan)
        self.seen: set[Node] = set()
        # The most work that an attempt got through, and what stopped it.
        self.furthest = -1, Reason("most of its work does not follow from one input")

    def best(self) -> Region | Reason:
        # Positions and token types are looked up too, but may have one row for the whole batch.
        given = Flow(self.program).after(self.body.parameters)
        layers = sorted(
            (node for node in self.body.walk() if operand_of(node) in given), key=_table_size, reverse=True
        )
        for layer in itertools.islice((node for node in layers if node not in self.seen), _MAX_SEEDS):
            for seed in self._seeds(layer):
                if region := self._from_seed(layer, seed):
                    return region
        return self.furthest[1]

    def _from_seed(self, layer: Node, seed: Input) -> Region | None:
        """The region that can be trimmed if there is one, or else any."""
        plain = replace(seed, sizes=tuple(None if size == LENGTH else size for size in seed.sizes))
        if seed == plain:
            return self._attempt(layer, seed, trims=False)[0]
        trimmed, untrimmed = self._attempt(layer, seed, trims=True)
        if trimmed is not None:
            return trimmed
        # Some reshapes can be followed only if the positions are.
        region = self._attempt(layer, plain, trims=False)[0] or self._attempt(layer, seed, trims=False)[0]
        return region and replace(region, untrimmed=untrimmed)

    def _seeds(self, layer: Node) -> Iterator[Input]:
        x, seen = operand_of(layer), self.program.statistics.shapes.get(layer.name)
        if x is None or x.node.block is not self.body:
            return
        if self.aliases.is_reshaped(x):
            return
        if axes := geometry.spatial_axes(layer):
            yield Input(x, (BATCH, *[None] * (axes + 1)))
            return
        features = () if layer.has_arg("indices") else (None,)
        for rank in (len(seen.shape) - 1,) if seen else (2, 1):
            if rank == 2:
                yield from (Input(x, (*order, *features)) for order in ((BATCH, LENGTH), (LENGTH, BATCH)))
            elif rank > 0:
                yield Input(x, (BATCH, *[None] * (rank - 1), *features))

    def _attempt(self, layer: Node, seed: Input, trims: bool) -> tuple[Region | None, Reason]:
        """The seed's longest region, if that has enough work, and why it is no longer."""
        facts, inner, reason = self._interpret(seed, self.nodes)
        self.seen.update(each for node in inner for each in nested(node))
        reached = work = _work(self.program, inner)
        while inner and work >= self.needed:
            outputs = self._outputs(facts, inner, trims)
            if isinstance(outputs, dict):
                if len(outputs) > _MAX_OUTPUTS or len(facts.assumptions.inputs) > _MAX_INPUTS:
                    reason = Reason("it would have to copy many tensors")
                    break
                # The nodes that were left out must assume and demand nothing.
                facts = self._interpret(seed, self.nodes[: self.nodes.index(inner[-1]) + 1])[0]
                trims = trims and bool(facts.padding.demands)
                return Region(self.body, layer, facts, inner, outputs, work, trims), reason
            reason = reason or outputs
            work -= _work(self.program, [inner.pop()])
        if reason and not trims and reached > self.furthest[0]:
            self.furthest = reached, reason
        return None, reason

    def _interpret(self, seed: Input, nodes: list[Node]) -> tuple[Interpreter, list[Node], Reason]:
        facts, inner = Interpreter(seed, self.aliases, self.program.plan), []
        for node in nodes:
            try:
                if facts.visit(node):
                    inner.append(node)
            except Unproved as error:
                return facts, inner, Reason(f"{{op}} {error}", op=_label(facts.node))
        return facts, inner, NO_REASON

    def _outputs(self, facts: Interpreter, nodes: list[Node], trims: bool) -> dict[Value, Shape] | Reason:
        """The results that later nodes read, or why the region cannot end here."""
        inside = {each for node in nodes for each in nested(node)}
        outputs = {}
        for value in (value for node in reversed(nodes) for value in node.outputs):
            if inside.issuperset(value.users):
                continue
            known = facts.known(value)
            if not value.is_tensor or not isinstance(known, Shaped):
                return NO_REASON
            if trims and symbolic.count(known.shape, LENGTH):
                return Reason("every position of {op} can be seen", op=_label(value.node))
            if (BATCH,) not in known.shape or self.aliases.is_written(value):
                return Reason("the result of {op} cannot be put together from parts", op=_label(value.node))
            outputs[value] = known.shape
        names = {node.name for node in inside}
        if not outputs or any(not unit.isdisjoint(names) and not unit <= names for unit in self.units):
            return NO_REASON
        return outputs
