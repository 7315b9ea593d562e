"""Moves branches that repeat from layer to layer into methods of their own, so that each is saved once.

    %y = If(%is_taken) { ... %x ... weight_3 ... }      %y = self._branch_0(%is_taken, %x, weight_3)

For each name that is set in only one block of a branch, torch's loader allocates as much memory as the
whole source takes. That is quadratic in a model's depth: gigabytes for a decoder of 30 layers.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from . import types
from .builder import Builder
from .data import Method, identity
from .graph import GET_STATE, SET_STATE, Block, Constant, Node, Value
from .signatures import Argument, Signature
from .writer import is_join_operand

# Nodes in branches times all nodes. This many cost the loader about 15 MB, and smaller graphs stay flat.
_MAX_FLAT = 500_000


def outline_branches(methods: Mapping[str, Method]) -> Mapping[str, Method]:
    """The methods as they should be saved. Those given are not changed."""
    nodes = [node for method in methods.values() for node in method.body.walk()]
    if len(nodes) * sum(node.block.owner is not None for node in nodes) <= _MAX_FLAT:
        return methods
    written = {node.attrs["path"] for node in nodes if node.kind == SET_STATE}
    outlined = {name: Method(method.signature, method.body.copy()) for name, method in methods.items()}
    blocks = [method.body for method in outlined.values()]
    while blocks:
        alike: dict[Hashable, list[_Branch]] = defaultdict(list)
        for node in _outermost_branches(blocks):
            branch = _Branch(node, written)
            alike[branch.form].append(branch)
        blocks = []
        for branches in alike.values():
            if len(branches) > 1 and any(list(block) for block in branches[0].node.blocks):
                name = f"_branch_{len(outlined) - len(methods)}"
                outlined[name] = _outline(branches, name)
            else:
                blocks += [block for branch in branches for block in branch.node.blocks]
    return outlined


def _outermost_branches(blocks: Iterable[Block]) -> Iterator[Node]:
    for node in (node for block in blocks for node in block):
        if node.kind == "prim::If":
            yield node
        else:
            yield from _outermost_branches(node.blocks)


class _Branch:
    """Branches of equal ``form`` differ only in their operands, which are read at the places in ``uses``."""

    def __init__(self, node: Node, written: Collection[str]) -> None:
        self.node, self._written = node, written
        self.uses: list[tuple[Node, int]] = []
        self._numbers: dict[Value, int] = {}
        self.form = self._form_of(node)

    def operand(self, use: int) -> Value:
        user, index = self.uses[use]
        return user.inputs[index]

    def _form_of(self, node: Node) -> Hashable:
        inputs = tuple(self._form_of_input(node, index) for index in range(len(node.inputs)))
        blocks = tuple(
            tuple(
                self._form_of(inner)
                for inner in (block.start, *block, block.end)
                if not self._reads_constant_state(inner)
            )
            for block in node.blocks
        )
        self._numbers |= {value: len(self._numbers) + index for index, value in enumerate(node.outputs)}
        attrs = tuple((name, identity(data)) for name, data in node.attrs.items())
        return node.kind, node.overload, attrs, inputs, blocks, tuple(str(x.type) for x in node.outputs)

    def _form_of_input(self, user: Node, index: int) -> Hashable:
        value = user.inputs[index]
        if value in self._numbers:
            return self._numbers[value]
        if isinstance(value, Constant) and not _may_vary(value, user):
            return str(value.type), identity(value.data)
        if is_join_operand(value.node):
            # It must stay right before its user, so this branch is like no other.
            return value
        self.uses.append((user, index))
        return str(value.type)

    def _reads_constant_state(self, node: Node) -> bool:
        """Whether this reads an attribute that is never set, which the caller can read as well."""
        return node.kind == GET_STATE and node.attrs["path"] not in self._written


def _may_vary(operand: Constant, user: Node) -> bool:
    """Torch's own forms, such as a tuple's index or an exception's class, need constants."""
    is_plain_op = user.kind in ("prim::ListConstruct", "prim::Return") or not user.kind.startswith("prim::")
    return is_plain_op and not isinstance(operand.data, str | None)


def _outline(branches: Sequence[_Branch], name: str) -> Method:
    """Replace each branch by a call of the method ``name``, and give that method."""
    first = branches[0]
    # Uses that have the same operand as each other in every branch share a parameter.
    parameters: dict[Hashable, list[int]] = defaultdict(list)
    for use in range(len(first.uses)):
        column = [branch.operand(use) for branch in branches]
        keys = tuple(map(_key, column))
        if not (isinstance(column[0], Constant) and len(set(keys)) == 1):
            parameters[keys].append(use)
    first_uses = [uses[0] for uses in parameters.values()]
    body = Block(first.operand(use).type for use in first_uses)
    for branch in branches:
        _call(name, branch.node, [branch.operand(use) for use in first_uses])
    for branch in branches[1:]:
        branch.node.erase()
    first.node.move_before(body.end)
    for parameter, uses in zip(body.parameters, parameters.values(), strict=True):
        for user, index in (first.uses[use] for use in uses):
            user.set_input(index, parameter)
    for node in body.walk():
        if node.kind == GET_STATE and not node.output.users:
            node.erase()
    body.end.set_inputs([_result(Builder(body.end), first.node)])
    arguments = tuple(Argument(f"x{index}", value.type) for index, value in enumerate(body.parameters))
    return Method(Signature(name, "", arguments, (Argument("", body.results[0].type),)), body)


def _key(value: Value) -> Hashable:
    return (str(value.type), identity(value.data)) if isinstance(value, Constant) else value


def _call(name: str, branch: Node, arguments: Sequence[Value]) -> None:
    """Make the branch's users read the results of a call instead."""
    nested = {node for block in branch.blocks for node in block.walk()}
    for value in arguments:
        if value.node in nested:
            value.node.move_before(branch)
    build = Builder(branch)
    results = [build.call_method(build.state("", None), name, arguments, _result_type(branch))]
    if len(branch.outputs) > 1:
        results = build.node("prim::TupleUnpack", results, [x.type for x in branch.outputs]).outputs
    for old, new in zip(branch.outputs, results, strict=False):
        old.replace_uses(new)


def _result(build: Builder, branch: Node) -> Value:
    """The branch's outputs as the one result that a method has."""
    if len(branch.outputs) > 1:
        return build.node("prim::TupleConstruct", branch.outputs, [_result_type(branch)]).output
    return branch.output if branch.outputs else Constant(None)


def _result_type(branch: Node) -> types.Type:
    if len(branch.outputs) > 1:
        return types.tuple_of([value.type for value in branch.outputs])
    return branch.output.type if branch.outputs else types.NONE
