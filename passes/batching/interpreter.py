"""Follows the samples and positions of one tensor, the seed, through a method.

A node is *inner* if it is a layer on the seed, or reads what an inner node gave. Each inner node is proved to
give, on a part of the batch, that part of its result. All other nodes are *outer*. They need not be
understood, because they will run on the whole batch. What an inner node needs of their results is checked at
run time.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..ir import Block, Constant, Node, Role, Value, types
from ..ops import symbolic, table
from ..ops.axes import Axes, Read
from ..ops.symbolic import BATCH, LENGTH, ONE, WHOLE, Shape, Size, Unproved
from ..ops.traits import Trait
from ..quant.plan import Plan
from ..quant.precision import Precision
from . import scalars
from .assumptions import Assumptions, Input
from .padding import Padding
from .scalars import Known, Outside, Shaped

# A node and one of its operands.
Use = tuple[Node, Value]


@dataclass
class Edits:
    """What must change in the inner nodes if they are to run on a part of the batch.

    ``inputs`` has the uses of each tensor from outside. ``lookups`` are outer embeddings that are to take a
    part of their indices, which saves cutting their larger result. The others give an integer's exponents of
    the ratios of the part's batch size and length to the whole's. ``numbers`` are operands that must keep the
    whole's value, and ``sizes`` are items of lists that must get the part's.
    """

    inputs: dict[Input, list[Use]] = field(default_factory=dict)
    lookups: list[Node] = field(default_factory=list)
    numbers: dict[Use, dict[Size, int]] = field(default_factory=dict)
    sizes: dict[tuple[Node, Value, int], dict[Size, int]] = field(default_factory=dict)


def operand_of(layer: Node) -> Value | None:
    """The tensor that a layer or an embedding is applied to."""
    if not table.has(layer, Trait.WEIGHTED):
        return None
    return layer.arg("indices") if layer.has_arg("indices") else layer.inputs[0]


def nested(node: Node) -> Iterator[Node]:
    yield node
    for block in node.blocks:
        yield from block.walk_with_ends()


def operands(node: Node) -> set[Value]:
    """What a node and its blocks read."""
    return {value for each in nested(node) for value in each.inputs}


class Interpreter:
    def __init__(self, seed: Input, aliases: Aliases, plan: Plan) -> None:
        self.seed, self.aliases, self.plan = seed, aliases, plan
        self.assumptions, self.edits, self.padding = Assumptions(seed), Edits(), Padding()
        self.axes: dict[Node, Axes] = {}
        self.inner: set[Value] = set()
        self._seed_shape = tuple(symbolic.axis_of(size or symbolic.unknown()) for size in seed.sizes)
        whole = tuple(tuple(WHOLE.get(size, size) for size in axis) for axis in self._seed_shape)
        self._known: dict[Value, Known] = {seed.value: Shaped(whole)}
        # An exported program reads all sizes off its inputs, even if it then puts the positions first.
        if (source := _transposed(seed.value)) and len(whole) == 2 and not aliases.is_reshaped(source):
            self._known[source] = Shaped(whole[::-1])
        self._arithmetic = scalars.Arithmetic()
        # The node that is being visited, which may lie in a branch.
        self.node = seed.value.node
        self._lists: list[Value] = []
        self._read: set[Value] = set()

    def visit(self, node: Node) -> bool:
        """Whether the next node of the method is inner. Raises if it can be neither inner nor outer."""
        self.node = node
        read = operands(node)
        if read.isdisjoint(self.inner) and not any(operand_of(x) is self.seed.value for x in nested(node)):
            self._check_can_go_first(node)
            self._evaluate(node)
            return False
        self._read |= read - self.inner
        self._visit_inner(node)
        return True

    def known(self, value: Value) -> Known:
        return scalars.of_constant(value) if isinstance(value, Constant) else self._known.get(value, ...)

    # The operands, as the rules ask for them.

    def shape(self, tensor: Value) -> Shape | None:
        if isinstance(tensor, Constant):
            return tuple(map(symbolic.sized, tensor.data.shape))
        if tensor is self.seed.value:
            return self._seed_shape
        known = self.known(tensor)
        if isinstance(known, Size):
            return ()
        if tensor not in self.inner or isinstance(known, Outside):
            return None
        if not isinstance(known, Shaped):
            raise Unproved("has an operand of unknown shape")
        return known.shape

    def tensors(self, values: Sequence[Value]) -> list[Value]:
        optional = [value for value in values if value.type == types.OPTIONAL_TENSOR]
        if any(self.known(value) is ... for value in optional):
            raise Unproved("has an operand that may be None")
        return [x for x in values if x.is_tensor or (x in optional and self.known(x) is not None)]

    def items(self, listed: Value) -> Sequence[Value]:
        if isinstance(listed, Constant) and isinstance(listed.data, list):
            return [Constant(item) for item in listed.data]
        if not listed.made_by("prim::ListConstruct") or self.aliases.is_edited(listed):
            raise Unproved("has a list of unknown length")
        return listed.node.inputs

    def number(self, integer: Value) -> Size:
        known = self.known(integer)
        return _of_whole(known) if isinstance(known, Size) else Size.of(symbolic.Symbol(is_size=False))

    def sizes(self, listed: Value, like: Shape) -> list[Size]:
        known = self.known(listed)
        if not isinstance(known, tuple) or not all(isinstance(size, Size) for size in known):
            raise Unproved("has sizes that are unknown")
        self._lists.append(listed)
        sizes = list(known)
        for part in WHOLE:
            for index, size in enumerate(sizes):
                is_missing = sum(x.power(part) for x in sizes) < symbolic.count(like, part)
                if is_missing and (whole := self._whole_in(size, part)):
                    self.items(listed)
                    sizes[index] = size / whole * part
                    self.edits.sizes.setdefault((self.node, listed, index), {})[part] = 1
        return sizes

    def _whole_in(self, size: Size, part: Size) -> Size | None:
        """The factor of ``size`` that is the whole's batch size or length, or is likely to be."""
        if not size.is_whole:
            return None
        if size.power(WHOLE[part]) > 0:
            return WHOLE[part]
        axes = [axis + offset for axis in self.seed.axes(part) for offset in (0, len(self.seed.sizes))]
        for symbol in size.symbols:
            if symbol.axis in axes and symbol.value and symbol.value.node.block.owner is None:
                self.assumptions.equal[symbol.value, part] = None
                return Size.of(symbol)
        return None

    # Outer nodes.

    def _check_can_go_first(self, node: Node) -> None:
        """Raise unless it makes no difference that the node runs before the inner nodes so far."""
        for each in nested(node) if self.inner else ():
            written = effects.written_inputs(each)
            if each.blocks or each.kind == "prim::Return" or _only_reports(each):
                continue
            if effects.has_effects(each) and (effects.is_opaque(each) or not written):
                raise Unproved("has side effects")
            for target in written:
                if target.node.block is each.block is not node.block and effects.returns_fresh_tensors(
                    target.node
                ):
                    continue
                read = (x for x in self._read if not isinstance(x, Constant) and types.is_mutable(x.type))
                if self.aliases.escapes(target) or any(self.aliases.may_alias(target, x) for x in read):
                    raise Unproved("writes to a tensor that is in use")

    def _evaluate(self, node: Node) -> None:
        given = list(map(self.known, node.inputs))
        if node.role is Role.ASSUMPTION:
            self.assumptions.conditions.append(node.output)
            results = [True]
        elif node.kind == "prim::If" and isinstance(given[0], bool):
            taken = node.blocks[not given[0]]
            for inner in taken:
                self._evaluate(inner)
            results = list(map(self.known, taken.results))
        else:
            results = scalars.rearranged(node, given) or self._arithmetic.results(node, given)
        for value, known in zip(node.outputs, results, strict=True):
            if value not in self._known and not self.aliases.is_written(value):
                self._known[value] = known

    # Inner nodes.

    def _visit_inner(self, node: Node) -> None:
        self.node = node
        if node.kind == "prim::If":
            results = self._visit_branch(node)
        elif node.blocks:
            raise Unproved("is a loop")
        elif effects.has_effects(node) and not (_only_reports(node) or self._writes_temporary(node)):
            raise Unproved("has side effects")
        else:
            results = self._visit_op(node)
        self.inner.update(node.outputs)
        self._known.update(zip(node.outputs, results, strict=True))

    def _writes_temporary(self, node: Node) -> bool:
        """Whether it writes to a new tensor that only it reads, or that is the same for every part."""
        x = root = node.inputs[0]
        if effects.written_inputs(node) != [x] or x not in self.inner:
            return False
        is_new = effects.returns_fresh_tensors(x.node) or effects.written_inputs(x.node)
        if is_new and effects.data_users(x) == [node]:
            return True
        # This is how a mask is built in place.
        while root in self.inner and table.has(root.node, Trait.VIEW):
            root = root.node.inputs[0]
        is_fresh = root in self.inner and effects.returns_fresh_tensors(root.node)
        return is_fresh and not any(scalars.varies(self.known(value)) for value in (root, *node.inputs))

    def _visit_branch(self, node: Node) -> list[Known]:
        condition = self._condition(node)
        blocks = [node.blocks[not condition]] if isinstance(condition, bool) else node.blocks
        # A block that raises gives no result, and does so for every part of the batch or for none.
        blocks = [block for block in blocks if not _raises(block)]
        for inner in (inner for block in blocks for inner in block):
            self._visit_inner(inner)
        for value, source in zip(node.outputs, blocks[0].results, strict=True) if len(blocks) == 1 else ():
            self.padding.pass_on(source, value)
        columns = [
            [self._passed_on(block.results[index]) for block in blocks] for index in range(len(node.outputs))
        ]
        if any(len(set(column)) > 1 and any(map(scalars.varies, column)) for column in columns):
            self.node = node
            raise Unproved("has branches that give different shapes")
        return [column[0] if len(set(column)) == 1 else ... for column in columns]

    def _condition(self, branch: Node) -> Known:
        """Torch's attention converts a mask unless it holds floats, as it does by then. That is assumed."""
        test = branch.inputs[0].made_by("aten::__not__")
        query = test and test.inputs[0].made_by("aten::is_floating_point")
        mask = query and self._passed_on(query.inputs[0])
        if isinstance(mask, Outside) and any(value.is_tensor for value in branch.outputs):
            self.assumptions.floats[mask.value] = None
            return False
        return self.known(branch.inputs[0])

    def _passed_on(self, value: Value) -> Known:
        """What is known of a value once it has gone through a branch or a container."""
        known = self.known(value)
        is_outside = value.is_tensor and value not in self.inner and not isinstance(known, Size)
        return ... if isinstance(value, Constant) and is_outside else Outside(value) if is_outside else known

    def _visit_op(self, node: Node) -> list[Known]:
        if (results := scalars.rearranged(node, list(map(self._passed_on, node.inputs)))) is not None:
            if node.kind == "prim::unchecked_cast":
                self.padding.pass_on(node.inputs[0], node.output)
            return results
        results = self._computed_numbers(node)
        return self._apply_rule(node) if results is None else results

    def _computed_numbers(self, node: Node) -> list[Known] | None:
        """The results of an op that gives only numbers, which a trace may hold as 0-d tensors."""
        takes_numbers = all(isinstance(self.known(x), Size) for x in node.inputs if x.is_tensor)
        if not takes_numbers and (any(x.is_tensor for x in node.outputs) or table.axes_rule(node)):
            return None
        given = [_of_whole(x) if isinstance(x, Size) else x for x in map(self.known, node.inputs)]
        results = self._arithmetic.results(node, given)
        for value, known in zip(node.outputs, results, strict=True):
            if types.holds_tensor(value.type) and not isinstance(known, Size):
                return None
        self._check_other_operands(node, Counter())
        return results

    def _apply_rule(self, node: Node) -> list[Known]:
        rule, decision = table.axes_rule(node), self.plan.decisions.get(node.name)
        if node.kind == "prim::NumToTensor":
            return [Shaped(())]
        if rule is None:
            raise Unproved("is not known to keep samples apart")
        if decision is not None and decision.precision is Precision.DYNAMIC:
            raise Unproved("has one range for the whole batch")
        self._lists = []
        axes = rule(node, self)
        inputs = [self._note_input(node, read) for read in axes.reads]
        explained = Counter([*self._lists, *(read.value for read in axes.reads), *axes.unread])
        if table.has(node, Trait.CONCATENATES):
            explained = Counter(node.inputs[:1])
        elif table.has(node, Trait.READS_FIRST_ONLY):
            explained.update(x for x in node.inputs[1:] if x.is_tensor and x in self.inner)
        if self.seed.value in node.inputs and self.seed.value not in explained:
            raise Unproved("reads the whole batch")
        self._check_other_operands(node, explained)
        self._check_axes(axes, self.padding.visit(node, axes, inputs))
        self.axes[node] = axes
        if axes.parts is not None:
            return [tuple(map(Shaped, axes.parts))]
        return [Shaped(axes.shape)] * len(node.outputs)

    def _check_other_operands(self, node: Node, explained: Counter[Value]) -> None:
        """An operand that no rule explains must be the same for every part of the batch, or be made so."""
        for value in Counter(node.inputs) - explained:
            known = self.known(value)
            if isinstance(known, Size) and not known.is_fixed:
                self.edits.numbers[node, value] = {part: -known.power(part) for part in WHOLE}
            elif scalars.varies(known) or (value.is_tensor and value in explained):
                raise Unproved("reads the whole batch")

    def _check_axes(self, axes: Axes, excused: set[tuple[int, int]]) -> None:
        """``excused`` has the reads and axes across which an op needs only the live positions."""
        if symbolic.count(axes.shape, BATCH) > 1 or any(BATCH in axes.shape[axis] for axis in axes.indexed):
            raise Unproved("mixes samples")
        if any(not symbolic.is_fixed(axes.shape[n]) and axes.shape[n] != (LENGTH,) for n in axes.indexed):
            raise Unproved("mixes positions")
        for index, read in enumerate(() if axes.reshapes else axes.reads):
            for axis, (factors, along) in enumerate(
                zip(read.shape, read.along, strict=True), -len(read.shape)
            ):
                if along is None and BATCH in factors:
                    raise Unproved("mixes samples")
                if along is None and LENGTH in factors and (index, axis) not in excused:
                    raise Unproved("reads every position")

    def _note_input(self, node: Node, read: Read) -> Input | None:
        """What the read assumes, if its tensor is from outside."""
        x, sizes = read.value, tuple(map(_expected, read.shape))
        operand, known = x, self.known(x)
        if isinstance(known, Outside):
            x = known.value
        elif x in self.inner or isinstance(known, Size):
            return None
        if ONE in sizes and not read.broadcasts:
            raise Unproved("has an operand of unknown shape")
        if isinstance(x, Constant):
            if x.data.dim() != len(sizes):
                raise Unproved("has operands of different ranks")
            if all(
                size is None or (own == 1 and read.broadcasts)
                for size, own in zip(sizes, x.data.shape, strict=True)
            ):
                return None
        if x is operand and sizes[-1:] == (None,) and self._is_lookup_for(node, x):
            self.edits.lookups.append(x.node)
            self._note_input(x.node, Read(x.node.arg("indices"), read.shape[:-1], (), read.broadcasts))
            return None
        found = Input(x, sizes, read.broadcasts)
        user = node.inputs[0].node if table.has(node, Trait.CONCATENATES) else node
        others = (each for each, uses in self.edits.inputs.items() if (user, operand) in uses)
        if any(each != found for each in others) or (user is not node and user.output.users != [node]):
            raise Unproved("reads an operand in two ways")
        self.assumptions.inputs[found] = None
        self.edits.inputs.setdefault(found, []).append((user, operand))
        return found

    def _is_lookup_for(self, node: Node, x: Value) -> bool:
        lookup = x.made_by("aten::embedding")
        if lookup is None or x.users != [node] or node.inputs.count(x) != 1 or self.aliases.is_written(x):
            return False
        weight, indices = lookup.const("weight"), lookup.arg("indices")
        return weight is not ... and weight.dim() == 2 and not self.aliases.is_written(indices)


def _transposed(matrix: Value) -> Value | None:
    node = matrix.made_by("aten::t", "aten::transpose")
    is_swap = node and (node.kind == "aten::t" or {node.const("dim0"), node.const("dim1")} == {0, 1})
    return matrix.node.inputs[0] if is_swap else None


def _expected(axis: symbolic.Axis) -> Size | None:
    """A tensor from outside cannot be cut along an axis that has more than its samples or its positions."""
    return None if symbolic.is_fixed(axis) else axis[0] if len(axis) == 1 else ONE


def _of_whole(size: Size) -> Size:
    return size * symbolic.product((whole / part) ** size.power(part) for part, whole in WHOLE.items())


def _raises(block: Block) -> bool:
    return any(node.kind == "prim::RaiseException" for node in block)


def _only_reports(node: Node) -> bool:
    return node.kind in ("prim::RaiseException", "aten::warn")
