"""Local simplifications that see through containers, casts and rank checks.

Scripted library code wraps every op in these, and they hide the data flow from later passes.
"""

from collections.abc import Sequence

from ..analysis.aliasing import Aliases
from ..analysis.tensors import TensorFacts
from ..ir import Builder, Constant, Node, Value, constant, types
from ..ir.patterns import known, op, operand
from ..ir.rewrite_rules import RewriteRules
from ..ops import kinds

_MAX_UNROLLED_TRIPS = 64
_LIST_READERS = kinds.aten("cat stack len __getitem__ any all") | {"prim::ListUnpack"}
_DROPOUTS = kinds.aten("dropout feature_dropout alpha_dropout feature_alpha_dropout")

_Results = Sequence[Value] | None
_RULES: RewriteRules["Peephole", Sequence[Value]] = RewriteRules()


class Peephole:
    """Applies the rules below. It must visit a method's nodes in program order."""

    def __init__(self, aliases: Aliases) -> None:
        self.aliases = aliases
        self.facts = TensorFacts(aliases)

    def visit(self, node: Node) -> bool:
        results = _RULES.apply(self, node)
        if results is not None:
            node.replace_with(*results)
            return True
        self.facts.visit(node)
        return node.kind == "prim::If" and _hoist_results(node)

    def items(self, container: Value) -> Sequence[Value] | None:
        node = container.made_by("prim::TupleConstruct", "prim::ListConstruct")
        if node is None or (node.kind == "prim::ListConstruct" and self.aliases.is_edited(container)):
            return None
        return node.inputs

    @_RULES.on("prim::TupleUnpack", "prim::ListUnpack")
    def unpack(self, node: Node) -> _Results:
        items = self.items(node.inputs[0])
        return items if items is not None and len(items) == len(node.outputs) else None

    @_RULES.on("prim::TupleIndex", "aten::__getitem__")
    def index(self, node: Node) -> _Results:
        items, position = self.items(node.inputs[0]), constant(node.inputs[1])
        if items is not None and isinstance(position, int) and -len(items) <= position < len(items):
            return [items[position]]
        return None

    @_RULES.on("aten::len")
    def length(self, node: Node) -> _Results:
        if (size := node.inputs[0].made_by("aten::size")) and not self.aliases.is_edited(size.output):
            return [Builder.after(size).op("aten::dim", size.inputs[0])]
        if (table := node.inputs[0].made_by("prim::DictConstruct")) and not table.inputs:
            return None if self.aliases.is_edited(table.output) else [Constant(0)]
        items = self.items(node.inputs[0])
        return None if items is None else [Constant(len(items))]

    @_RULES.on("aten::dim")
    def rank(self, node: Node) -> _Results:
        """Query the earliest tensor of the same rank, so that later ones have no user that blocks fusion."""
        (tensor,) = node.inputs
        if self.aliases.is_reshaped(tensor):
            return None
        if (rank := self.facts.rank(tensor, node)) is not None:
            return [Constant(rank)]
        root = self.facts.rank_root(tensor)
        if root is tensor or self.aliases.is_reshaped(root):
            return None
        return [Builder(node).op("aten::dim", root)]

    @_RULES.on("aten::size")
    def width(self, node: Node) -> _Results:
        if node.overload != "int" or node.const("dim") != -1 or self.aliases.is_reshaped(node.inputs[0]):
            return None
        width = self.facts.width(node.inputs[0], node) or _width_of_split_weight(node.inputs[0], node)
        return None if width is None else [Constant(width)]

    @_RULES.on("prim::unchecked_cast")
    def cast(self, node: Node) -> _Results:
        return node.inputs if node.inputs[0].type.isSubtypeOf(node.output.type) else None

    @_RULES.on("aten::__is__", "aten::__isnot__")
    def identity_test(self, node: Node) -> _Results:
        value, other = node.inputs
        if value is other and value.is_tensor:
            return [Constant(node.kind == "aten::__is__")]
        never_none = constant(other) is None and not types.NONE.isSubtypeOf(value.type)
        if never_none or (value.is_tensor and other.is_tensor and not self.aliases.may_alias(value, other)):
            return [Constant(node.kind == "aten::__isnot__")]
        return None

    @_RULES.on("aten::unsqueeze")
    def repeated_view(self, node: Node) -> _Results:
        """Reuse an equal view just before. Attention unsqueezes one input thrice, then tests identity."""
        previous = node.prev
        if (
            previous.kind != node.kind
            or previous.inputs[0] is not node.inputs[0]
            or self.aliases.is_reshaped(node.output)
        ):
            return None
        return previous.outputs if previous.const("dim") == node.const("dim") != ... else None

    @_RULES.on("aten::wait")
    def wait(self, node: Node) -> _Results:
        ready = node.inputs[0].made_by("prim::fork")
        return ready.inputs if ready else None

    @_RULES.on("prim::fork")
    def unused_future(self, node: Node) -> _Results:
        return None if node.output.users else node.inputs

    @_RULES.on(*_DROPOUTS, *(f"{kind}_" for kind in _DROPOUTS))
    def dropout(self, node: Node) -> _Results:
        return node.inputs[:1] if node.const("train") is False or node.const("p") == 0 else None

    @_RULES.on("aten::has_torch_function")
    def python_override(self, node: Node) -> _Results:
        return [Constant(False)]

    @_RULES.on("prim::Loop")
    def unroll(self, loop: Node) -> _Results:
        """Unroll a short loop that indexes constants, such as one weight per layer."""
        (body,) = loop.blocks
        trips, carried = constant(loop.inputs[0]), loop.inputs[2:]
        if trips == 0 or constant(loop.inputs[1]) is False:
            return carried
        runs_through = constant(loop.inputs[1]) is True and constant(body.results[0]) is True
        is_indexing = any(
            user.kind in ("aten::__getitem__", "aten::select") and isinstance(user.inputs[0], Constant)
            for user in body.parameters[0].users
        )
        if not (runs_through and is_indexing and isinstance(trips, int) and trips <= _MAX_UNROLLED_TRIPS):
            return None
        for node in body.walk():
            node.name = node.origin = ""
        for trip in range(trips):
            carried = tuple(body.copy_before(loop, [Constant(trip), *carried])[1:])
        return carried

    @_RULES.on("prim::ListConstruct")
    def remove_appends(self, node: Node) -> _Results:
        """Give each reader of a list that straight-line code appends to its own finished list."""
        users = set(node.output.users)
        appends = {user for user in users if user.kind == "aten::append"}
        if not appends or any(user.kind not in _LIST_READERS for user in users - appends):
            return None
        if any(user.block is not node.block or user.output.users for user in appends):
            return None
        if any(user.inputs[1] is node.output for user in appends):
            return None
        items, cursor = list(node.inputs), node
        while users:
            cursor = cursor.next
            for user in (cursor, *(inner for block in cursor.blocks for inner in block.walk())):
                if user in appends:
                    items.append(user.inputs[1])
                elif user in users:
                    user.set_input(0, Builder(user).node(node.kind, items, [node.output.type]).output)
                users.discard(user)
        for append in appends:
            append.erase()
        return [Constant(None)]


_SPLIT = op(("aten::split", "aten::split_with_sizes"), known("weight"), operand("sizes"), 0)


def _width_of_split_weight(x: Value, at: Node) -> int | None:
    """The width of a weight that is split by rows, if ``x`` is the input of a linear layer on one part."""
    for user in x.users:
        if user.kind == "aten::linear" and user.inputs[0] is x and user.block is at.block:
            parts = user.arg("weight").made_by("prim::ListUnpack")
            if parts and (found := _SPLIT.first(parts.inputs[0])):
                return int(found.const("weight").shape[-1])
    return None


def _hoist_results(branch: Node) -> bool:
    """Replace results that do not depend on the branch taken, or only repeat its condition or a result."""
    changed = False
    earlier: dict[tuple[Value, Value, str], Value] = {}
    for result, first, second in zip(branch.outputs, *(b.results for b in branch.blocks), strict=True):
        if not result.users:
            continue
        data = constant(first), constant(second)
        same_constant = type(data[0]) in (bool, int, str) and first.type == second.type and data[0] == data[1]
        if first is second or same_constant:
            replacement = first
        elif data[0] is True and data[1] is False:
            replacement = branch.inputs[0]
        else:
            replacement = earlier.setdefault((first, second, str(result.type)), result)
        if replacement is not result:
            result.replace_uses(replacement)
            changed = True
    return changed
