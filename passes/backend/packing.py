"""Packs weights ahead of time, and stores each of them once.

Torch saves a packed weight by unpacking it, so two packs of one weight would be stored twice.
Those, and packs that torch cannot save at all, sit in a small object that saves the plain
tensors and packs them on load.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..bridge import holders
from ..bridge.assembler import Slot
from ..errors import ConfigError
from ..ir import Builder, Constant, Node, Value, namespaces, signatures
from ..ir.data import identity
from ..program import Program
from ..quant.weights import Weight

PLACEHOLDER = f"{namespaces.PLACEHOLDERS}::packed"

_ENGINE_LOCK = threading.RLock()
_BACKENDS: Any = torch.backends.quantized


def active_engine() -> str:
    """The selected engine. On Apple Silicon torch starts with none, though it has qnnpack."""
    if _BACKENDS.engine == "none" and "qnnpack" in _BACKENDS.supported_engines:
        return "qnnpack"
    return str(_BACKENDS.engine)


@contextlib.contextmanager
def using_engine(engine: str | None) -> Iterator[None]:
    """Select a quantized engine, which is process-wide state, for a while. None is the active one.

    Torch cannot go back to having no engine, so then the active one stays selected.
    """
    if engine is not None and engine not in _BACKENDS.supported_engines:
        raise ConfigError(
            f"This build of torch has no {engine} engine, only {', '.join(_BACKENDS.supported_engines)}. "
            'Choose one of those as the target, or "portable".'
        )
    with _ENGINE_LOCK:
        previous = active_engine()
        _select(engine or previous)
        try:
            yield
        finally:
            _select(previous)


def _select(engine: str) -> None:
    if engine != "none":
        _BACKENDS.engine = engine


def _signature(op: str) -> signatures.Signature:
    signature = signatures.find(op)
    if signature is None:
        raise ConfigError(f"Torch has no op {op}. A target's library must register the ops that it uses.")
    return signature


@dataclass
class _Pack:
    op: str
    arguments: Sequence[Any]
    placeholders: list[Node]
    on_load: bool = False
    unpack: str | None = None


class Packer:
    """Emits a placeholder for each packed weight. ``finish`` then stores the packs that are still used."""

    def __init__(self) -> None:
        self._packs: dict[Hashable, _Pack] = {}
        self._objects: dict[Hashable, tuple[Slot, list[Node]]] = {}
        self._checks: dict[type, Sequence[Any]] = {}
        self._computed: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    def tensor(self, weight: Weight, form: str) -> torch.Tensor:
        """What the weight's method ``form`` returns, so that all its users see one tensor."""
        tensor: torch.Tensor = self.once((weight, form), getattr(weight, form))
        return tensor

    def pack(
        self,
        build: Builder,
        op: str,
        *arguments: Any,
        private_to: Hashable = None,
        on_load: bool | None = None,
        unpack: str | None = None,
    ) -> Value:
        """The result of the prepack ``op``. Users that differ in ``private_to`` get their own.

        With ``on_load`` the file holds the arguments, and loading it runs ``op``. That is for a pack that
        torch cannot save or that suits only this CPU, and is the default for a target's own ops. The
        arguments then stay in memory too, unless the op ``unpack`` can give them back from the pack.
        """
        signature = _signature(op)
        if unpack is not None and len(_signature(unpack).returns) != len(signature.arguments):
            raise ConfigError(f"{unpack} must return each of the arguments of {op}.")
        pack = self._packs.setdefault((op, identity(arguments), private_to), _Pack(op, arguments, []))
        pack.on_load |= namespaces.is_declared(op) if on_load is None else on_load
        pack.unpack = pack.unpack or unpack
        pack.placeholders.append(build.node(PLACEHOLDER, [], [signature.returns[0].type]))
        return pack.placeholders[-1].output

    def hold(self, build: Builder, cls: type, *state: Any) -> Value:
        """An object of a class that TorchScript can compile, which is made from ``state`` on load."""
        key = cls, identity(state)
        if key not in self._objects:
            self._objects[key] = holders.instance_of(cls, state), []
        slot, placeholders = self._objects[key]
        placeholders.append(build.node(PLACEHOLDER, [], [slot.type]))
        return placeholders[-1].output

    def check_on_load(self, cls: type, *state: Any) -> None:
        """Keep one object as ``hold`` does, which no method reads. Making it raises if the load must fail."""
        self._checks[cls] = state

    def finish(self, program: Program) -> None:
        for cls, state in self._checks.items():
            path = program.unused_path("_check")
            program.state[path] = holders.instance_of(cls, state)
            program.carried.add(path)
        for slot, placeholders in self._objects.values():
            path = f"_packed.{len(program.state)}"
            program.state[path] = slot
            for node in placeholders:
                if not node.erased:
                    node.replace_with(Builder(node).state(path, slot.type))
        packs = [pack for pack in self._packs.values() if not all(n.erased for n in pack.placeholders)]
        copies = Counter(identity(pack.arguments[0]) for pack in packs)
        for pack in packs:
            pack.placeholders = [node for node in pack.placeholders if not node.erased]
            if pack.on_load or copies[identity(pack.arguments[0])] > 1:
                path = f"_packed.{len(program.state)}"
                program.state[path] = slot = holders.packed_on_load(pack.op, pack.arguments, pack.unpack)
                for node in pack.placeholders:
                    build = Builder(node)
                    holder = build.state(path, slot.type)
                    node.replace_with(build.attribute(holder, "packed", node.output.type))
            else:
                packed = holders.prepack(pack.op, pack.arguments)
                for node in pack.placeholders:
                    node.replace_with(Constant(packed, node.output.type))
