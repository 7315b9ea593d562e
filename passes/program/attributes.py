"""Chooses the attributes that a module keeps although its methods do not need them."""

from collections.abc import Container, Iterator

import torch

from ..bridge.assembler import Slot, SlotRole
from ..bridge.source import Member, Source, join
from ..ir import Node, types
from ..ir.data import memory_of
from ..ir.graph import GET_STATE
from ..notices import quiet
from ..ops import table
from ..ops.traits import Trait
from .program import Program

_BOOKKEEPING = ("training", "_is_full_backward_hook")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_INTERNAL_NAMES = ("_jitquant", "_packed")
_INTERNAL_CLASSES = ("jitquant.", "torch.ao.quantization.", "torch.ao.nn.quantized.")


def keep_for_host(program: Program, source: Source, folded: Container[str] = ()) -> None:
    """Keep the buffers and plain attributes that no method reads, as the host program may.

    Call this before freezing. ``folded`` names those that methods did read, before an earlier freezing.
    """
    weights = memory_of([slot.value for slot in program.state.values() if _may_be_weight(slot)])
    for owner in _own_modules(program, source):
        is_torch_module = bool(owner.home) and program.module_classes.get(owner.home, "").startswith("torch.")
        for name, type_ in source.attribute_types(owner).items():
            path = join(owner.home, name)
            is_internal = name in (*_BOOKKEEPING, *_STATISTICS) or name.startswith(_INTERNAL_NAMES)
            if is_internal or path in program.state or path in folded or not types.is_data(type_):
                continue
            slot = source.slot(owner, name, type_)
            is_public = slot.role is SlotRole.ATTRIBUTE and not is_torch_module and not name.startswith("_")
            is_wanted = slot.value is not None and (slot.role is SlotRole.BUFFER or is_public)
            if is_wanted and not memory_of(slot.value) & weights:
                program.state[path] = slot
                program.for_host.add(path)


def _may_be_weight(slot: Slot) -> bool:
    return slot.role is SlotRole.PARAMETER or (isinstance(slot.value, torch.Tensor) and slot.value.dim() > 1)


def _own_modules(program: Program, source: Source) -> Iterator[Member]:
    """The modules that were inlined, less observers, fake-quantizers and packed weights."""
    left_out: set[str] = set()
    for member in source.modules():
        parent, _, name = member.path.rpartition(".")
        class_name = program.module_classes.get(member.path, "")
        is_internal = name.startswith(_INTERNAL_NAMES) or class_name.startswith(_INTERNAL_CLASSES)
        is_quantizer = "fake_quant_enabled" in source.attribute_types(member)
        if member.path and (
            parent in left_out or member.path in program.state or is_internal or is_quantizer
        ):
            left_out.add(member.path)
        elif member.path == member.home:
            yield member


def carry_attributes(program: Program, model: torch.jit.ScriptModule) -> None:
    """Keep every attribute but the weights of submodules, as ``convert_jit`` may be asked for any.

    Call this before freezing. One that only enters arithmetic stays a variable for now, so that it can
    still be preserved as one. The others may decide the graph's shape, and are folded as usual.
    """
    readers: dict[str, list[Node]] = {}
    for node in program.walk():
        if node.kind == GET_STATE:
            readers.setdefault(node.attrs["path"], []).extend(node.output.users)
    # A tied weight is read under only one of its names.
    read = memory_of([program.state[path].value for path in readers if _may_be_weight(program.state[path])])
    with quiet():
        source = Source(model)
        for owner in source.modules():
            for name, type_ in source.attribute_types(owner).items():
                path = join(owner.home, name)
                is_weight = bool(owner.home) and path in readers and types.is_mutable(type_)
                is_hidden = name.startswith("_") or name in _BOOKKEEPING
                if types.is_data(type_) and not (is_weight or is_hidden or _is_in_opaque(program, path)):
                    slot = source.slot(owner, name, type_)
                    if owner.home and path not in readers and memory_of(slot.value) & read:
                        continue
                    program.state.setdefault(path, slot)
                    program.carried.add(path)
                    if all(map(_is_plain_arithmetic, readers.get(path, ()))):
                        program.preserved.add(path)


def _is_in_opaque(program: Program, path: str) -> bool:
    """Whether the attribute belongs to a submodule that is not inlined."""
    while path := path.rpartition(".")[0]:
        if path in program.state:
            return True
    return False


def _is_plain_arithmetic(node: Node) -> bool:
    if node.kind in ("prim::Return", "prim::TupleConstruct"):
        return node.block.owner is None
    if not table.has(node, Trait.BROADCASTS) or not node.output.is_tensor:
        return False
    producers = [value.node for value in node.inputs]
    return any(
        producer.kind == "prim::Param" or table.has(producer, Trait.WEIGHTED | Trait.ACTIVATION)
        for producer in producers
    )
