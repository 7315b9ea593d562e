"""The metadata of a module that jitquant built: a versioned JSON string in one attribute.

A saved graph keeps no module paths and no custom node attributes, so they are stored here.
``quant.stored`` has the fields of requests and plans.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections import defaultdict
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch

from ..errors import ModelError
from ..ir import Node, types
from ..quant import stored
from . import migrations

if TYPE_CHECKING:
    from .program import Program

ATTRIBUTE = "_jitquant_manifest"
FORMAT = 2


class ModelKind(str, Enum):
    """What a module is. Its manifest has ``paths``, what ``insert_observers`` notes, or a ``plan`` too."""

    FLOAT = "float"
    PREPARED = "prepared"
    QUANTIZED = "quantized"


def encode(stage: ModelKind, **content: Any) -> str:
    return json.dumps({"format": FORMAT, "stage": stage.value, **content}, separators=(",", ":"))


def read(model: torch.jit.ScriptModule) -> dict[str, Any]:
    """The model's manifest, which is empty if jitquant did not build the model."""
    content: dict[str, Any] = json.loads(getattr(model, ATTRIBUTE, "{}"))
    if content.get("format", FORMAT) > FORMAT:
        raise ModelError(
            f"This model was made by a newer jitquant (format {content['format']}; this one reads "
            f"up to {FORMAT}). Upgrade jitquant."
        )
    return migrations.manifest_from_format_1(content) if content.get("format") == 1 else content


def note_repair(result: torch.jit.ScriptModule, text: str) -> None:
    """Put ``text`` before whatever a result's plan says of its repair."""
    content = read(result)
    plan = content["plan"]
    plan["repair"] = "; ".join(filter(None, [text, plan.get("repair")]))
    setattr(result, ATTRIBUTE, encode(ModelKind.QUANTIZED, plan=plan, paths=content.get("paths", {})))


def in_pickle(attributes: bytes) -> list[dict[str, Any]]:
    """The manifests among a saved module's attributes, its submodules' too, without unpickling any."""
    found = []
    # A pickled string is an X, its length in four bytes, and its text. This one starts as ``encode`` has it.
    for head in re.finditer(rb'X(.{4})(?=\{"format":\d+,"stage":")', attributes, re.DOTALL):
        with contextlib.suppress(ValueError):
            found.append(json.loads(attributes[head.end() : head.end() + int.from_bytes(head[1], "little")]))
    return found


def kind_of(model: object) -> ModelKind | None:
    """The model's kind, or None if jitquant did not build it."""
    stage = read(model).get("stage") if isinstance(model, torch.jit.ScriptModule) else None
    return None if stage is None else ModelKind(stage)


def describe(program: Program) -> str:
    paths = {key: [node.path for node in nodes] for key, nodes in _ops_by_kind(program).items()}
    if program.plan.decisions:
        return encode(ModelKind.QUANTIZED, plan=stored.write_plan(program.plan), paths=paths)
    return encode(ModelKind.FLOAT, paths=paths, classes=program.module_classes)


def restore_paths(program: Program, content: dict[str, Any], stage: ModelKind = ModelKind.FLOAT) -> None:
    """Give the ops of a re-read module of this kind their paths back. Saving keeps the order of ops."""
    if content.get("stage") == stage:
        for key, nodes in _ops_by_kind(program).items():
            if len(paths := content.get("paths", {}).get(key, ())) == len(nodes):
                for node, path in zip(nodes, paths, strict=True):
                    node.path = path


def _ops_by_kind(program: Program) -> dict[str, list[Node]]:
    ops = defaultdict(list)
    for name, method in program.methods.items():
        for node in method.body.walk():
            # Lowering does not name the ops that it adds.
            if node.name or (node.signature and any(types.is_mutable(value.type) for value in node.outputs)):
                ops[f"{name}/{node.kind}"].append(node)
    return ops
