"""A program's ``forward`` as an ``nn.Module`` that ``torch.export`` can trace."""

import inspect
import itertools
import keyword
import re
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..analysis.aliasing import Aliases
from ..bridge.assembler import private_state
from ..errors import ModelError
from ..ir import Block, Constant, Node, Value
from ..ir.data import identity, tensors_in
from ..program import Program
from . import scalars
from .group_loops import GroupInterpreter, GroupOperators
from .scalars import RuntimeScalar


def as_module(program: Program, names: Sequence[str], keeps_branches: bool) -> nn.Module:
    """A module whose ``forward`` takes the arguments with these names. The others keep their defaults."""
    method, aliases = program.methods["forward"], Aliases(program)
    members = _Members(type(program.name, (nn.Module,), {})())
    members.add_state(program)
    members.add_constants(method.body)
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)
    ]
    signature = inspect.Signature(parameters)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        for tensor in tensors_in(given):
            # Torch does not guard dtypes, and the trace resolves each branch on one.
            torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)
        state = {path: members.read_state(path, path in aliases.assigned) for path in members.state}
        operators = GroupOperators(aliases, members.numbers)
        interpreter = GroupInterpreter(operators, members.load, state, keeps_branches)
        with torch.fx.traceback.preserve_node_meta():
            (result,) = interpreter.run(
                method.body, [given.get(a.name, a.default) for a in method.signature.arguments]
            )
        for path in (path for path in state if path in aliases.assigned):
            members.write_state(path, state[path])
        return _returned(result)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    type(members.root).forward = forward
    return members.root.eval()


def _returned(result: Any) -> Any:
    return pytree.tree_map(scalars.as_argument, result, is_leaf=lambda x: isinstance(x, RuntimeScalar))


class _Members:
    """Holds a program's tensors in a tree of modules, by the paths of the ops that read them."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.constants: dict[Hashable, str] = {}
        # The key of each tensor, by its id. Exporting does not let a tensor's address be read.
        self.keys: dict[int, Hashable] = {}
        self.numbers: dict[Value, Any] = {}
        self.state: dict[str, str] = {}
        self.scalar_state: set[str] = set()

    def add_state(self, program: Program) -> None:
        for path, slot in private_state(
            {path: program.state[path] for path in sorted(program.used_state())}
        ).items():
            if not isinstance(slot.value, Tensor | int | float):
                raise ModelError(
                    f"A .pt2 file holds only tensors and numbers as state, and this model keeps a "
                    f"{slot.type} in {path}."
                )
            if not isinstance(slot.value, Tensor):
                self.scalar_state.add(path)
            data = slot.value.detach() if isinstance(slot.value, Tensor) else scalars.as_tensor(slot.value)
            self.state[path] = self.add(*path.rpartition(".")[::2], data, is_weight=False)

    def add_constants(self, body: Block) -> None:
        for user in body.walk_with_ends():
            for index, value in enumerate(user.inputs):
                for tensor in tensors_in(value.data) if isinstance(value, Constant) else ():
                    key = self.keys[id(tensor)] = identity(tensor)
                    if key not in self.constants:
                        # A view would be saved with all of its storage.
                        is_whole = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
                        data = tensor.detach() if is_whole else tensor.detach().clone()
                        self.constants[key] = self.add(
                            user.path,
                            _role(user, index),
                            data,
                            data.is_floating_point() and "quantize" not in user.kind,
                        )
                    if value.is_tensor and not tensor.dim() and not tensor.is_complex():
                        self.numbers[value] = tensor.item()

    def add(self, path: str, name: str, tensor: Tensor, is_weight: bool) -> str:
        """Give the tensor's qualified name."""
        owner, parts = self.root, []
        for part in filter(None, path.split(".")):
            parts.append(next(x for x in _names(part) if x in owner._modules or _is_unused(x, owner)))
            if parts[-1] not in owner._modules:
                owner.add_module(parts[-1], nn.Module())
            owner = owner.get_submodule(parts[-1])
        name = next(x for x in _names(name) if _is_unused(x, owner))
        if is_weight:
            owner.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        else:
            owner.register_buffer(name, tensor)
        return ".".join([*parts, name])

    def get(self, name: str) -> Any:
        """Exporting swaps the module's tensors for fake ones, so they are looked up anew each time."""
        return reduce(getattr, name.split("."), self.root)

    def load(self, value: Constant) -> Any:
        return pytree.tree_map_only(Tensor, lambda x: self.get(self.constants[self.keys[id(x)]]), value.data)

    def read_state(self, path: str, is_assigned: bool) -> Any:
        # An assignment leaves the old tensor as it was, whereas a buffer is overwritten.
        tensor = self.get(self.state[path]).clone() if is_assigned else self.get(self.state[path])
        return RuntimeScalar(tensor) if path in self.scalar_state else tensor

    def write_state(self, path: str, data: Any) -> None:
        buffer = self.get(self.state[path])
        new = scalars.as_tensor(data) if path in self.scalar_state else data
        fits = isinstance(new, Tensor) and new.shape == buffer.shape
        if not fits or (path not in self.scalar_state and new.dtype != buffer.dtype):
            raise ModelError(
                f"A buffer of a .pt2 file has one shape and dtype, and this model changes those of {path}."
            )
        buffer.copy_(new)


def _is_unused(name: str, owner: nn.Module) -> bool:
    """A loaded program's root is a ``GraphModule``, which has more attributes of its own."""
    return not (
        hasattr(owner, name)
        or hasattr(torch.fx.GraphModule, name)
        or name == "meta"
        or keyword.iskeyword(name)
    )


def _names(wanted: str) -> Iterator[str]:
    """Torch writes these names into Python code, so they hold only what an identifier may."""
    stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)
    return (f"{stem}_{number}" if number else stem for number in itertools.count())


def _role(user: Node, index: int) -> str:
    """What a constant is to the op that reads it. Integers are named for the layer that dequantizes them."""
    name = user.signature.arguments[index].name if user.signature else "constant"
    if user.kind == "aten::to" and not index:
        return "weight"
    if "dequantize" in user.kind:
        return f"weight_{name.removesuffix('s')}" if index else "weight"
    return "constant" if name in ("self", "other", "input") else name
