"""Lets a program run on whichever device its module is moved to.

``Module.to`` moves parameters and buffers, but neither the constants that freezing made of weights, nor
the devices that a trace names. So those follow a tensor that does move, the anchor::

    %y = aten::linear(%x, <weight>)          %device = prim::device(<anchor>)
    %z = aten::ones([4], device="cpu")       %y = aten::linear(%x, aten::to(<weight>, %device))
                                             %z = aten::ones([4], device=%device)
"""

from collections.abc import Callable
from typing import Any

import torch

from ..bridge.devices import CPU
from ..ir import Builder, Constant, Node, Value, reader, types
from ..ir.graph import GET_STATE
from .program import Program

_SEQUENCES: dict[type, str] = {list: "prim::ListConstruct", tuple: "prim::TupleConstruct"}


def follow_device(program: Program, anchor: Callable[[Builder], Value]) -> None:
    """Put constants on the device of the tensor that ``anchor`` reads."""
    for method in program.methods.values():
        body = method.body
        users = list(body.walk_with_ends())
        start = Builder(next(iter(body), body.end))
        device = start.node("prim::device", [anchor(start)], [types.DEVICE]).output
        for user in users:
            for index, value in enumerate(user.inputs):
                if _names_the_cpu(program, value):
                    user.set_input(index, device)
                elif isinstance(value, Constant) and _must_move(value.data, user):
                    user.set_input(index, _on_device(Builder(user), value, device))


def stay_on_cpu(device: Value) -> None:
    """Undo ``follow_device``, given the device that it read. Folding makes constants of the sequences."""
    for user in device.users:
        if user.kind == "aten::to" and not user.name:
            user.replace_with(user.inputs[0])
    device.node.replace_with(Constant(CPU))


def _names_the_cpu(program: Program, value: Value) -> bool:
    if value.type != types.DEVICE:
        return False
    if isinstance(value, Constant):
        return bool(value.data == CPU)
    return value.node.kind == GET_STATE and program.state[value.node.attrs["path"]].value == CPU


def _must_move(data: Any, user: Node) -> bool:
    if type(data) in _SEQUENCES:
        return any(_must_move(item, user) for item in data)
    if not isinstance(data, torch.Tensor) or data.is_quantized or data.is_mkldnn:
        return False
    # Arithmetic takes a CPU scalar on any device, and a trace computes its sizes with such scalars.
    return data.dim() > 0 or (data.is_floating_point() and user.kind not in reader.ARITHMETIC)


def _on_device(build: Builder, value: Value, device: Value) -> Value:
    if not isinstance(value, Constant) or not _must_move(value.data, build.anchor):
        return value
    if isinstance(value.data, torch.Tensor):
        return build.op("aten::to.prim_Device", value, device)
    inner = value.type.containedTypes()
    kinds = inner * len(value.data) if isinstance(value.data, list) else inner
    items = [_on_device(build, Constant(x, kind), device) for x, kind in zip(value.data, kinds, strict=True)]
    return build.node(_SEQUENCES[type(value.data)], items, [value.type]).output
