"""Adds methods with which a model quantizes its own linear layers, after it has been shipped.

    reset_observers_m     layer.reset()
    observe_m             layer.observe(%w); %y = aten::linear(%x, %w, %b)
    quantize_m            layer.pack(%w, %b)
    quantized_m           %y = layer(%x)

Each ``layer`` is a submodule that holds one weight's observer and, later, its packed form.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Optional

import torch
from torch import Tensor, nn

from ..analysis.aliasing import Aliases
from ..bridge.assembler import Slot
from ..ir import Block, Builder, Constant, Node, Value, types
from ..ir.data import Method
from ..ir.graph import GET_STATE
from ..program import Program
from ..quant.precision import Scheme
from ..simplify.dead_code import remove_dead_code
from ..torchscript import script

_SCOPE = "_jitquant_on_device"


class _Layer(nn.Module):
    packed: Optional[torch.classes.quantized.LinearPackedParamsBase]  # type: ignore[name-defined]  # noqa: UP045

    def __init__(self, observer: Any, reduce_range: bool) -> None:
        super().__init__()
        self.observer, self.reduce_range = observer, reduce_range
        self.is_observed = False
        self.packed = None

    @torch.jit.export
    def reset(self) -> None:
        self.observer.reset_min_max_vals()
        self.is_observed = False

    @torch.jit.export
    def observe(self, weight: Tensor) -> None:
        self.observer(weight.detach())
        self.is_observed = True

    @torch.jit.export
    def pack(self, weight: Tensor, bias: Tensor | None) -> None:
        assert self.is_observed, "Call the observe_ method before the quantize_ method."
        scale, zero_point = self.observer.calculate_qparams()
        rows = weight.size(0)
        scales, zero_points = scale.double().expand(rows), zero_point.long().expand(rows)
        levels = torch.quantize_per_channel(
            weight.detach(), scales.contiguous(), zero_points.contiguous(), 0, torch.qint8
        )
        self.packed = torch.ops.quantized.linear_prepack(
            levels, None if bias is None else bias.detach().clone()
        )

    def forward(self, x: Tensor) -> Tensor:
        packed = self.packed
        assert packed is not None, "Call the quantize_ method before the quantized_ method."
        y: Tensor = torch.ops.quantized.linear_dynamic(torch.atleast_2d(x), packed, self.reduce_range)
        return y.squeeze(0) if x.dim() == 1 else y


def companions(method: str) -> list[str]:
    return [f"{step}_{method}" for step in ("reset_observers", "observe", "quantize", "quantized")]


def add_on_device_methods(program: Program, method: str) -> bool:
    """The new methods quantize each linear layer with a dynamic request and a weight that no call changes."""
    original = program.methods[method]
    reset, pack = _empty([]), _empty(original.body.parameters)
    observe, quantized = original.body.copy(), original.body.copy()
    layers: dict[Hashable, str] = {}

    def call(anchor: Node, path: str, name: str, *arguments: Value) -> Value:
        build = Builder(anchor)
        layer = build.state(path, program.state[path].type)
        if name == "forward":
            return build.call_method(layer, name, arguments, types.TENSOR)
        return build.call_method(layer, name, [_read(build, value) for value in arguments])

    for node in _eligible(program, Method(original.signature, quantized)):
        request, (x, weight, bias) = program.requests[node.name], node.inputs
        key = (_source(weight), _source(bias), id(request.weight), request.reduce_range)
        if key not in layers:
            path = layers[key] = f"{_SCOPE}.{method}_layers.{len(layers)}"
            program.state[path] = Slot.of_module(script(_Layer(request.weight, request.reduce_range)))
            call(reset.end, path, "reset")
            call(observe.end, path, "observe", weight)
            call(pack.end, path, "pack", weight, bias)
        node.replace_with(call(node, layers[key], "forward", x))

    usual = original.signature
    silent = replace(usual, returns=(replace(usual.returns[0], type=types.NONE),))
    signatures = replace(silent, arguments=()), usual, silent, usual
    bodies = reset, observe, pack, quantized
    program.methods.update(zip(companions(method), map(Method, signatures, bodies), strict=True))
    program.name_nodes(afresh=True)
    remove_dead_code(program)
    return bool(layers)


def _eligible(program: Program, method: Method) -> list[Node]:
    # Preserved attributes count as written, but here only the method's own writes matter.
    aliases = Aliases(replace(program, methods={"": method}, preserved=set()))

    def is_unchanged(value: Value) -> bool:
        source = _source(value)
        return source is not None and source not in aliases.assigned and not aliases.is_written(value)

    def is_matrix(value: Value) -> bool:
        data = value.data if isinstance(value, Constant) else program.state[value.node.attrs["path"]].value
        return isinstance(data, Tensor) and data.dim() == 2 and data.dtype == torch.float32

    return [
        node
        for node in method.body.walk()
        if node.kind == "aten::linear"
        and (request := program.requests.get(node.name))
        and request.scheme is Scheme.DYNAMIC
        and all(map(is_unchanged, node.inputs[1:]))
        and is_matrix(node.arg("weight"))
    ]


def _source(value: Value) -> Hashable:
    """What identifies a stored tensor, or None for one that is computed."""
    if isinstance(value, Constant):
        return id(value.data)
    path: str | None = value.node.attrs["path"] if value.made_by(GET_STATE) else None
    return path


def _read(build: Builder, stored: Value) -> Value:
    return stored if isinstance(stored, Constant) else build.state(stored.node.attrs["path"], stored.type)


def _empty(parameters: list[Value]) -> Block:
    body = Block(value.type for value in parameters)
    body.end.set_inputs([Constant(None)])
    return body
