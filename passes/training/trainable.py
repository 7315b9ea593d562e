"""Reads a model as a program that can still be trained: nothing is frozen, and the module tree is kept."""

import re
from dataclasses import replace

import torch

from ..bridge.assembler import SlotRole
from ..bridge.source import Source, join
from ..errors import ModelError
from ..ir import Node, Value, origins, types
from ..ir.graph import GET_STATE
from ..notices import notify, quiet
from ..ops import kinds, table
from ..ops.traits import Trait
from ..program import Program
from ..program.flatten import flatten
from ..simplify.freeze import fold_constants
from ..simplify.open_attention import spell_out_attention

_MATMULS = kinds.aten("matmul mm addmm")


def trainable(model: torch.jit.ScriptModule) -> Program:
    """The model as a program that can be trained. A simplified copy refers back to it by ``origin``."""
    program = flatten(model)
    _keep_tree(program, model)
    parameters = [slot.value for slot in program.state.values() if slot.role is SlotRole.PARAMETER]
    if any(x.is_floating_point() and x.dtype != torch.float32 for x in parameters):
        raise ModelError("Quantization-aware training needs float32 parameters. Call model.float() first.")
    if not parameters:
        _lift_constants(program)
    elif fixed := [node.name for node in program.walk() if _has_fixed_mode(node)]:
        notify(
            f"train() and eval() have no effect on {len(fixed)} op(s), such as {fixed[0]}: a trace keeps "
            "dropout and batch norm in the mode that it was made in. Script the model to train those."
        )
    elif isinstance(model, torch.jit.TracedModule):
        notify(
            "The model is traced, so train() and eval() switch only its fake-quantizers, not its own code."
        )
    fold_constants(program)
    # Attention's fast path would bypass the fake-quantizers in evaluation mode.
    spell_out_attention(program)
    for index, node in enumerate(program.walk()):
        node.origin = origins.of_place(index)
    return program


def _keep_tree(program: Program, model: torch.jit.ScriptModule) -> None:
    whole = tuple(f"{path}." for path, slot in program.state.items() if slot.role is SlotRole.MODULE)
    with quiet():
        source = Source(model)
        for owner in source.modules():
            if f"{owner.home}.".startswith(whole):
                continue
            for name, type_ in source.attribute_types(owner).items():
                if types.is_data(type_):
                    slot = source.slot(owner, name, type_)
                    if slot.role is not SlotRole.ATTRIBUTE or not name.startswith("_"):
                        program.state.setdefault(join(owner.home, name), slot)
                        program.carried.add(join(owner.home, name))


def _has_fixed_mode(node: Node) -> bool:
    if node.kind == "aten::batch_norm":
        return node.const("training") is not ... and node.const("running_mean") is not None
    return "dropout" in node.kind and node.has_arg("train") and node.const("train") is not ...


def _lift_constants(program: Program) -> None:
    """Make the weights of a frozen model parameters, under a module named after the op that uses them."""
    moved: dict[str, str] = {}
    for node in program.walk():
        for role, value in _weights(node).items():
            while table.has(value.node, Trait.VIEW):
                value = value.node.inputs[0]
            path = value.node.attrs["path"] if value.node.kind == GET_STATE else None
            if path is None or not (value.is_tensor and program.state[path].value.dtype == torch.float32):
                continue
            if path not in moved:
                node.path = node.path or re.sub(r"\W", "_", node.name).strip("_")
                moved[path] = program.unused_path(join(node.path, role))
                weight = program.state[path].value.detach().clone().requires_grad_()
                slot = replace(program.state[path], value=weight, role=SlotRole.PARAMETER)
                program.state[moved[path]] = slot
    for node in program.walk():
        if node.attrs.get("path") in moved:
            node.attrs["path"] = moved[node.attrs["path"]]
    program.carried -= set(moved)
    notify(
        f"The model is frozen, so {len(moved)} constant(s) became parameters, named after their ops. "
        "Freezing removed its dropout and its module tree, and fixed its batch norms' statistics, so "
        "train() cannot bring those back."
    )


def _weights(node: Node) -> dict[str, Value]:
    if node.kind == "aten::addmm":
        return {"weight": node.inputs[2], "bias": node.inputs[0]}
    if node.kind in _MATMULS:
        return {"weight": node.inputs[1]}
    if kinds.functional(node.kind) == "aten::add" and node.inputs[0].node.kind in _MATMULS:
        return {"bias": node.inputs[1]}
    return {name: node.arg(name) for name in ("weight", "bias") if node.has_arg(name)}
