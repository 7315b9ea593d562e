"""Runs one node of the IR that has no blocks, on symbolic sizes and traced tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..analysis.aliasing import Aliases
from ..backend import turbo_library
from ..errors import ModelError
from ..ir import Node, Value, namespaces
from ..targets.turbo import exporting
from . import python_ops, scalars
from .scalars import RuntimeScalar

_READS = frozenset("Bool Int Float IntImplicit FloatImplicit ScalarImplicit item is_nonzero".split())
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def refusal(node: Node, reason: str) -> ModelError:
    what = {"prim::If": "a branch", "prim::Loop": "a loop"}.get(node.kind, node.kind)
    return ModelError(f"A .pt2 file cannot hold {what} in {node.path or 'forward'}: {reason}")


class Operators:
    """``numbers`` has the number in each 0-d constant. Those that a trace computes from sizes join them."""

    def __init__(self, aliases: Aliases, numbers: Mapping[Value, Any]) -> None:
        self.aliases, self.numbers = aliases, dict(numbers)

    def apply(self, node: Node, operands: list[Any]) -> Any:
        name, first = node.kind.partition("::")[2], operands[0] if operands else None
        if namespaces.of(node.kind) == turbo_library.NAMESPACE:
            return exporting.call(node, scalars.as_argument(operands))
        if namespaces.of(node.kind) not in ("aten", "prim"):
            return _call(node, operands)
        if name in python_ops.ON_NODE:
            return python_ops.ON_NODE[name](node, *operands)
        if name in python_ops.ON_ANYTHING:
            return python_ops.ON_ANYTHING[name](*operands)
        if isinstance(first, list | dict) and name in python_ops.ON_CONTAINER:
            return python_ops.ON_CONTAINER[name](*operands)
        if isinstance(first, Tensor) and name in python_ops.ON_TENSOR:
            return python_ops.ON_TENSOR[name](*operands)
        if isinstance(first, Tensor) and name in _READS:
            return self.read_number(node, name, first)
        if name == "NumToTensor":
            self.note_number(node.output, None if isinstance(first, RuntimeScalar) else first)
            return self.unshared(node.output, scalars.as_tensor(first))
        if operands and all(isinstance(x, (int, float, RuntimeScalar, *_SYMBOLS)) for x in operands):
            if any(isinstance(x, RuntimeScalar) for x in operands) and name in scalars.ON_TENSORS:
                result = scalars.ON_TENSORS[name](*map(scalars.as_tensor, operands))
                return RuntimeScalar.of(result, node.output.type.kind())
            if any(isinstance(x, _SYMBOLS) for x in operands) and name in scalars.ON_SYMBOLS:
                return scalars.ON_SYMBOLS[name](*operands)
        if any(value in self.numbers for value in node.inputs) and len(node.outputs) == 1:
            self.note_number(node.output, self.traced_number(node, name, operands))
        return _call(node, operands)

    def read_number(self, node: Node, name: str, tensor: Tensor) -> Any:
        if (number := self.numbers.get(node.inputs[0])) is not None:
            return scalars.ON_SYMBOLS.get(name, lambda x: x)(number)
        return RuntimeScalar.of(self.unshared(node.inputs[0], tensor), node.output.type.kind())

    def unshared(self, value: Value, tensor: Tensor) -> Tensor:
        """A number must not see a later write to the tensor that it came from, or that was made of it."""
        return tensor.clone() if self.aliases.is_written(value) else tensor

    def note_number(self, tensor: Value, number: Any) -> None:
        if number is not None and not self.aliases.is_written(tensor):
            self.numbers[tensor] = number

    def traced_number(self, node: Node, name: str, operands: list[Any]) -> Any:
        numbers = []
        for value, operand in zip(node.inputs, operands, strict=True):
            if isinstance(operand, Tensor):
                operand = self.numbers.get(value, operand)
            if isinstance(operand, Tensor | RuntimeScalar):
                return None
            numbers.append(operand)
        return scalars.traced_result(name, numbers)


def _call(node: Node, operands: list[Any]) -> Any:
    signature = node.signature
    if signature is None or any(not isinstance(operands[i], Tensor) for i in signature.writes):
        raise refusal(node, "torch.export has no such op.")
    namespace, _, name = node.kind.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name), signature.overload or "default")
    given = list(zip(signature.arguments, map(scalars.as_argument, operands), strict=True))
    args = [data for argument, data in given if not argument.keyword_only]
    return op(*args, **{argument.name: data for argument, data in given if argument.keyword_only})
