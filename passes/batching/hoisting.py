"""Lets masks be computed before the layers whose results they take a size or a dtype from.

    %x = embedding(W, %ids)
    %places = arange(size(%x, 1))          %places = arange((size(%ids) + [768])[1])

The new expressions equal the old ones for input of any shape.
"""

import torch
from torch import Tensor

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.flow import closure
from ..analysis.tensors import TensorFacts
from ..ir import Block, Builder, Constant, Node, Value, types
from ..ops import axis_rules, table
from ..ops.traits import Trait

_MAX_OPS = 16
_SIZES = types.list_of(types.INT)


def hoist_queries(body: Block, aliases: Aliases) -> None:
    facts = TensorFacts(aliases, body.walk())
    # The tensors that are computed from a layer's result.
    layers = [node.outputs[0] for node in body.walk() if table.has(node, Trait.WEIGHTED)]
    late = closure(
        layers,
        lambda x: (y for user in effects.data_users(x) for y in _results(user) if types.holds_tensor(y.type)),
    )
    sizes = _Sizes(late, aliases)
    for node in body.walk():
        if node.kind == "prim::dtype" and (dtype := facts.dtype(node.inputs[0], node)):
            node.replace_with(Constant(dtype))
        elif node.kind == "aten::type_as" and node.inputs[0] not in late:
            if (dtype := facts.dtype(node.inputs[1], node)) and node.inputs[1] in late:
                node.set_input(1, Constant(torch.empty((), dtype=dtype)))
        elif node.kind == "aten::size" and node.block is body and node.inputs[0] in late:
            users = [user for user in node.output.users if _makes_early_tensor(user, late)]
            if users and not aliases.is_written(node.output) and sizes.can_compute(node.inputs[0]):
                build = Builder(node)
                hoisted = sizes.of(build, node.inputs[0])
                if len(node.inputs) > 1:
                    hoisted = build.inline(_item, hoisted, node.inputs[1])
                node.output.replace_uses(hoisted, users)


def _results(user: Node) -> list[Value]:
    return user.block.owner.outputs if user is user.block.end and user.block.owner else user.outputs


def _makes_early_tensor(user: Node, late: set[Value]) -> bool:
    """Whether a size, by way of this user, goes into a tensor that needs no layer's result.

    The analysis can follow a mask through a reshape, and a constant through an expansion.
    """
    numbers = closure(
        _results(user), lambda x: () if x.is_tensor else (y for each in x.users for y in _results(each))
    )
    return any(
        x.is_tensor
        and x not in late
        and not x.made_by("aten::view", "aten::reshape")
        and not _expands_constant(x.node)
        for x in numbers
    )


def _expands_constant(node: Node) -> bool:
    return node.kind == "aten::expand" and isinstance(node.inputs[0], Constant)


class _Sizes:
    """Computes the sizes of tensors from those of earlier ones, through a few ops that suit any rank."""

    def __init__(self, late: set[Value], aliases: Aliases) -> None:
        self._late, self._aliases = late, aliases
        self._lists: dict[Value, Value] = {}

    def can_compute(self, x: Value) -> bool:
        needed = closure([x], lambda y: _shaped_by(y) if y in self._late else ())
        if len(needed) > _MAX_OPS or any(y in self._late and not _shaped_by(y) for y in needed):
            return False
        return not any(self._aliases.is_reshaped(y) for y in needed if not isinstance(y, Constant))

    def of(self, build: Builder, x: Value) -> Value:
        if isinstance(x, Constant):
            return Constant(list(x.data.shape), _SIZES)
        if x not in self._lists:
            self._lists[x] = self._computed(build, x) if x in self._late else build.op("aten::size", x)
        return self._lists[x]

    def _computed(self, build: Builder, x: Value) -> Value:
        sizes, *others = (self.of(build, source) for source in _shaped_by(x))
        if table.has(x.node, Trait.WEIGHTED):
            rows, columns = x.node.const("weight").shape
            is_linear = x.node.kind == "aten::linear"
            return (
                build.inline(_with_last, sizes, rows)
                if is_linear
                else build.inline(_with_new, sizes, columns)
            )
        for other in others:
            sizes = build.op("aten::_infer_size", sizes, other)
        return sizes


def _shaped_by(x: Value) -> list[Value]:
    """The operands whose shapes decide this tensor's: a layer's one, or those that broadcast to it."""
    node = x.node
    if node.kind in ("aten::linear", "aten::embedding"):
        weight = node.const("weight")
        is_plain = (
            isinstance(weight, Tensor)
            and weight.dim() == 2
            and (not node.has_arg("bias") or node.const("bias") is not ...)
        )
        return [node.inputs[node.kind == "aten::embedding"]] if is_plain else []
    if node.kind in ("aten::layer_norm", "aten::rms_norm"):
        return [node.inputs[0]]
    if node.kind == "composite::add_layer_norm" or (
        node.kind == "composite::add_rms_norm" and x is node.outputs[1]
    ):
        return list(node.inputs[:2])
    is_norm = node.kind in ("composite::rms_norm", "composite::add_rms_norm")
    if any(value.type == types.OPTIONAL_TENSOR for value in node.inputs):
        return []
    return (
        [value for value in node.inputs if value.is_tensor]
        if is_norm or table.axes_rule(node) is axis_rules.elementwise
        else []
    )


def _item(sizes: list[int], axis: int) -> int:
    return sizes[axis]


def _with_last(sizes: list[int], size: int) -> list[int]:
    return sizes[:-1] + [size]


def _with_new(sizes: list[int], size: int) -> list[int]:
    return sizes + [size]
