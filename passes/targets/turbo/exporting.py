"""Makes a turbo result traceable by ``torch.export``, with the bits that it has in TorchScript.

The ops that a result stores hide facts from a tracer: a layer's sizes are in the data of its pack, and a
float kernel declines some values. So a trace calls their ``exported`` overloads, which are told those facts.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...backend import per_sample, turbo_shapes
from ...ir import Builder, Constant, Node, Value, namespaces
from ...program import Program
from ...simplify.dead_code import remove_dead_code
from . import schemas
from .window_copies import always_pad

_OPS: Any = getattr(torch.ops, schemas.NAMESPACE)
# The ops that run when these decline give the same bits, and a compiler can fuse them.
_LEFT_TO_TORCH = ("rotary", "append")
_WEIGHT_SIZES = "weight_sizes"


def call(node: Node, arguments: Sequence[Any]) -> Any:
    """Trace one of the library's ops, on the values of the node's inputs, after ``prepare_for_export``.

    If a float kernel declines such tensors, nothing is traced and its results are None, as they are in
    TorchScript. The branch that follows it is therefore decided.
    """
    name = node.kind.partition("::")[2]
    packet = getattr(_OPS, name)
    if name in _LEFT_TO_TORCH:
        return None
    if "exported" not in packet.overloads():
        return packet.default(*arguments)
    named = turbo_shapes.by_name(packet.default, arguments, {})
    facts = {_WEIGHT_SIZES: node.attrs[_WEIGHT_SIZES]} if "packed" in named else {}
    described = turbo_shapes.SHAPE_FUNCTIONS[name](**named, **facts)
    first = described[0] if isinstance(described, tuple) else described
    if first is None:
        return described
    if not first.shape:
        # A scalar has no layout to enforce.
        return packet.default(*map(_finite, arguments))
    # AOTInductor passes None for an empty list, so each is written in another way that means the same.
    empty = {"shape": list(first.shape[-1:] if name == "normalize" else first.shape)}
    spelled = [empty.get(key, [-1]) if _is_empty(value) else _finite(value) for key, value in named.items()]
    return packet.exported(*spelled, **facts, dim_order=first.dim_order)


def _is_empty(argument: Any) -> bool:
    return isinstance(argument, list) and not argument


def _finite(argument: Any) -> Any:
    """AOTInductor cannot load a call that holds infinity. The kernels round the largest double to it."""
    if isinstance(argument, list):
        return list(map(_finite, argument))
    is_infinite = isinstance(argument, float) and math.isinf(argument)
    return math.copysign(sys.float_info.max, argument) if is_infinite else argument


def prepare_for_export(program: Program) -> bool:
    """In a frozen program, replace each loop over samples by one op, and note each layer's weight sizes."""
    always_pad(program)
    for layer in _layers(program):
        if layer.kind == schemas.op("convolution") and not isinstance(layer.arg("x_scale"), Constant):
            _replace_loop(layer)
    layers = _layers(program)
    for layer in layers:
        layer.attrs[_WEIGHT_SIZES] = _OPS.weight_sizes(layer.const("packed"))
    remove_dead_code(program)
    return bool(layers)


def _layers(program: Program) -> list[Node]:
    ours = (node for node in program.walk() if namespaces.of(node.kind) == schemas.NAMESPACE)
    return [node for node in ours if node.has_arg("packed")]


def _replace_loop(layer: Node) -> None:
    """Results for library versions up to 3 spell ``per_sample_convolution`` out as a loop over the batch."""
    loop = layer.block.owner
    assert loop is not None
    kept = "packed stride padding dilation activation alpha beta scale zero_point residual_last".split()
    y = Builder(loop).op(
        schemas.op("per_sample_convolution"),
        x=_whole_batch(layer.arg("x").node.inputs[0], loop),
        residual=_whole_batch(layer.arg("residual"), loop),
        intervals=per_sample.INTERVALS,
        least_scale=per_sample.LEAST_SCALE,
        **{name: layer.arg(name) for name in kept},
    )
    (results,) = (node.inputs[0] for node in layer.block if node.kind == "aten::append")
    loop.erase()
    # A branch takes the only result, or joins several.
    for reader in results.users:
        if not reader.erased:
            branch = reader.block.owner
            (reader if reader.block is results.node.block or branch is None else branch).replace_with(y)


def _whole_batch(sample: Value, loop: Node) -> Value:
    """The value before the loop that a sample is cut from, found along the path of a batch of one."""
    while not isinstance(sample, Constant) and loop.blocks[0] in sample.node.block.scopes():
        node, index = sample.node, sample.node.outputs.index(sample)
        if node.kind == "prim::If":
            sample = node.blocks[1].results[index]
        elif node.kind == "prim::Param":
            sample = loop.inputs[index + 1]
        else:
            sample = node.inputs[0]
    return sample
