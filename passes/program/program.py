"""The unit that passes work on."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from ..bridge import assembler
from ..bridge.assembler import Slot
from ..ir import Constant, InvalidIR, Node, show_block, types, verify_block
from ..ir.data import Method, tensors_in
from ..ir.graph import GET_STATE, SET_STATE
from ..notices import quiet
from ..ops import composite_table, winograd
from ..quant.cache import WeightCache
from ..quant.plan import Plan
from ..quant.ranges import Ranges
from ..quant.request import Request
from ..quant.statistics import Statistics, result_key
from . import custom_calls, manifest
from .fake_quantization import is_round_trip, write_in_float
from .settings import PassSettings

if TYPE_CHECKING:
    from ..backend.target import Target
    from ..quant.weights import Weight

# Ample for the code, debug records and plan that one op is lowered to.
_BYTES_PER_NODE = 2**15


@dataclass(repr=False)
class Program:
    """A model as flat methods over named state, with all that is known about how to quantize it.

    The tables ``requests``, ``statistics``, ``ranges``, ``plan`` and ``weights`` are keyed by ``Node.name``,
    and the pipeline fills them in that order. Attributes in ``preserved`` stay variables, and those in
    ``carried`` are kept even if their uses were folded away. No method reads those in ``for_host``,
    which are there for the host program. ``custom`` describes the custom modules by path, for the manifest.
    """

    name: str
    methods: dict[str, Method]
    state: dict[str, Slot]
    module_classes: dict[str, str] = field(default_factory=dict)
    preserved: set[str] = field(default_factory=set)
    carried: set[str] = field(default_factory=set)
    for_host: set[str] = field(default_factory=set)
    custom: dict[str, dict[str, Any]] = field(default_factory=dict)
    target: Target | None = None
    settings: PassSettings = field(default_factory=PassSettings)
    requests: dict[str, Request] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=Statistics)
    ranges: Ranges = field(default_factory=Ranges)
    plan: Plan = field(default_factory=Plan)
    weights: dict[str, list[Weight]] = field(default_factory=dict)
    weight_cache: WeightCache = field(default_factory=WeightCache)

    def __str__(self) -> str:
        return "\n\n".join(show_block(name, method.body) for name, method in self.methods.items())

    def walk(self) -> Iterator[Node]:
        for method in self.methods.values():
            yield from method.body.walk()

    def named_nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.walk() if node.name}

    def name_nodes(self, afresh: bool = False) -> None:
        """Name each op that computes a tensor ``method/path:op#n``, leaving out parts that are empty."""
        taken = set() if afresh else set(self.named_nodes())
        counts: Counter[str] = Counter()
        for method_name, method in self.methods.items():
            scope = "" if method_name == "forward" else f"{method_name}/"
            for node in method.body.walk():
                if (node.name and not afresh) or not _computes_tensor(node):
                    continue
                op = node.kind.partition("::")[2]
                node.name = stem = f"{scope}{node.path}:{op}" if node.path else scope + op
                while node.name in taken:
                    counts[stem] += 1
                    node.name = f"{stem}#{counts[stem]}"
                taken.add(node.name)

    def verify(self) -> None:
        for method in self.methods.values():
            verify_block(method.body, self.state, set())
        names = Counter(node.name for node in self.walk() if node.name)
        if duplicates := [name for name, count in names.items() if count > 1]:
            raise InvalidIR(f"several ops are named {duplicates[0]!r}")

    def copy(self) -> Program:
        """A program that can be edited alone. It shares the weight cache and all tensors."""
        return replace(
            self,
            methods={name: Method(m.signature, m.body.copy()) for name, m in self.methods.items()},
            state=dict(self.state),
            preserved=set(self.preserved),
            carried=set(self.carried),
            for_host=set(self.for_host),
            requests=dict(self.requests),
            ranges=Ranges(self.ranges),
            plan=copy.deepcopy(self.plan),
            weights=dict(self.weights),
        )

    def move_result(self, source: str, destination: str) -> None:
        """Note that the op ``destination`` now computes what ``source`` did."""
        old, new = result_key(source), result_key(destination)
        self.statistics = self.statistics.updated(channel_stats={new: self.statistics.channel_stats.get(old)})
        self.ranges.pop(new, None)
        if old in self.ranges:
            self.ranges[new] = self.ranges[old]

    def unused_path(self, wanted: str) -> str:
        """``wanted``, with a number added if the state has that path already."""
        paths = (f"{wanted}_{number}" if number else wanted for number in itertools.count())
        return next(path for path in paths if path not in self.state)

    def weight_uses(self) -> Counter[Weight]:
        """How many ops use each quantized weight."""
        return Counter(weight for weights in self.weights.values() for weight in weights)

    def used_state(self) -> set[str]:
        return {node.attrs["path"] for node in self.walk() if node.kind in (GET_STATE, SET_STATE)}

    def live_state(self) -> dict[str, Slot]:
        kept = self.used_state() | self.preserved | self.carried
        return {path: slot for path, slot in self.state.items() if path in kept}

    def _saved_state(self) -> dict[str, Slot]:
        return self.live_state() | {path: self.state[path] for path in sorted(self.for_host)}

    def max_archive_bytes(self) -> int:
        """A generous bound on the saved size of this program, and of any that it is lowered to."""
        nodes = list(self.walk())
        constants = [x.data for node in nodes for x in node.inputs if isinstance(x, Constant)]
        tensors = tensors_in([constants, [slot.value for slot in self._saved_state().values()]])
        return sum(2 * x.numel() * x.element_size() for x in tensors) + _BYTES_PER_NODE * len(nodes) + 2**24

    def to_module(self, share_weights: bool = False) -> torch.jit.ScriptModule:
        """A ScriptModule that runs in stock torch, and has its own copy of the state.

        ``share_weights`` saves memory for a module that will not outlive the source model's weights.
        """
        if any(node.kind == custom_calls.KIND for node in self.walk()):
            clone = self.copy()
            custom_calls.write_as_calls(node for node in clone.walk() if node.kind == custom_calls.KIND)
            return clone.to_module(share_weights)
        if self.target and self.target.simulates_in_float and any(map(is_round_trip, self.walk())):
            clone = self.copy()
            write_in_float(clone.walk())
            return clone.to_module(share_weights)
        if any(composite_table.lookup(node) or winograd.is_marked(node) for node in self.walk()):
            clone = self.copy()
            winograd.spell_out(clone.walk())
            composite_table.decompose(clone.walk())
            clone.name_nodes()
            return clone.to_module(share_weights)
        state = self._saved_state()
        if manifest.ATTRIBUTE not in state:
            state[manifest.ATTRIBUTE] = Slot(manifest.describe(self), types.STR)
        with quiet():
            return assembler.assemble(self.name, state, self.methods, share_weights)


def _computes_tensor(node: Node) -> bool:
    if node.kind.startswith(("prim::", "state::")) or not node.outputs:
        return False
    return node.outputs[0].is_tensor or node.outputs[0].type == types.list_of(types.TENSOR)
