"""What an exported graph says of its nodes, beyond what the IR holds."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..ir import Node, Value

# Each size is an integer, or an expression in the sizes of the inputs.
Shape = tuple[Any, ...]


@dataclass
class Notes:
    """``examples`` are fake tensors. The guards make their shapes and dtypes hold on every call.

    The model itself called the ops in ``as_written``. Any other may be a part of a decomposed op.
    """

    examples: dict[Value, torch.Tensor] = field(default_factory=dict)
    as_written: set[Node] = field(default_factory=set)

    def shape(self, value: Value) -> Shape | None:
        example = self.examples.get(value)
        return None if example is None else tuple(map(expression_of, example.shape))

    def dtype(self, value: Value) -> torch.dtype | None:
        return self.examples[value].dtype if value in self.examples else None


def expression_of(size: int | torch.SymInt) -> Any:
    """A size in a form that can be compared without adding a guard to the caller's program."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr
