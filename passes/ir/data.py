"""What methods and attributes are made of, and how to tell whether two hold the same data."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from .graph import Block, Value
from .signatures import Argument, Signature
from .types import Type


@dataclass
class Method:
    signature: Signature
    body: Block

    def add_argument(self, name: str, type_: Type, default: Any) -> Value:
        """Append an optional argument, and give its value in the body."""
        arguments = (*self.signature.arguments, Argument(name, type_, default))
        self.signature = replace(self.signature, arguments=arguments)
        self.body.parameters.append(Value(type_, self.body.start))
        return self.body.parameters[-1]


def tensors_in(data: Any) -> Iterator[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, list | tuple | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from tensors_in(item)


def memory_of(data: Any) -> set[int]:
    """The addresses of the storages that the tensors in ``data`` lie in."""
    dense = [tensor for tensor in tensors_in(data) if tensor.layout == torch.strided and tensor.numel()]
    return {tensor.untyped_storage().data_ptr() for tensor in dense}


def identity(data: Any) -> Hashable:
    """A key that is equal for two views of the same elements, and for equal plain values of one type."""
    if isinstance(data, torch.Tensor) and data.layout == torch.strided and not data.is_quantized:
        return (data.data_ptr(), data.dtype, tuple(data.shape), data.stride(), data.is_conj(), data.is_neg())
    if isinstance(data, list | tuple):
        return (type(data), *map(identity, data))
    # Python takes 1, 1.0 and True to be equal, and 0.0 and -0.0.
    return repr(data) if data is None or isinstance(data, int | float | str) else id(data)
