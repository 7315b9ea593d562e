"""Rewrites a reference graph in the ``quantized_decomposed`` ops that PyTorch 2's back ends match.

    %q = quantize_per_tensor(%x, s, z)       %q = quantize_per_tensor(%x, s, z - 128, -128, 127, int8)
    %y = dequantize(%q)                      %y = dequantize_per_tensor(%q, s, z - 128, -128, 127, int8)
    %w = dequantize(qint8[...])              %w = dequantize_per_channel(int8[...], scales, ...)

Quantized values are plain int8 tensors. A dynamic layer gets its qparams from ``choose_qparams``, or for
each row from ``choose_qparams_per_token_asymmetric``.
"""

import importlib
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from ..export.dynamic_layers import Range, dynamic_quantization
from ..export.embeddings import use_integer_embeddings
from ..ir import Builder, Constant, Node, Value, constant
from ..ir.data import identity
from ..program import Program
from ..quant.formats import WeightFormat
from ..simplify.dead_code import remove_dead_code
from .weights import use_narrow_weights

# Importing this module of torch's defines the ops.
DEFINITIONS = "torch.ao.quantization.fx._decomposed"

_INT8 = (-128, 127, torch.int8)
_UNSIGNED_OFFSET = 128


def define_ops() -> None:
    importlib.import_module(DEFINITIONS)


def use_decomposed_ops(program: Program, formats: Collection[WeightFormat] = ()) -> None:
    """``formats`` are those of the weights, which the graph does not show for 4 and 16 bits."""
    define_ops()
    for node in program.walk():
        if len(node.outputs) == 1 and (found := dynamic_quantization(node.output)) is not None:
            node.replace_with(dynamic_round_trip(Builder(node), *found))
    remove_dead_code(program)
    weights: dict[Hashable, tuple[Any, ...]] = {}
    for node in program.walk():
        if node.kind != "aten::dequantize":
            continue
        if isinstance(weight := constant(node.inputs[0]), Tensor) and weight.is_quantized:
            # Layers that share a weight share its integers.
            if identity(weight) not in weights:
                weights[identity(weight)] = _stored(weight)
            node.replace_with(_op(Builder(node), *weights[identity(weight)]))
        elif quantize := node.inputs[0].made_by("aten::quantize_per_tensor", "aten::quantize_per_channel"):
            node.replace_with(_static_round_trip(quantize, Builder(node)))
    use_integer_embeddings(program)
    use_narrow_weights(program, formats)
    remove_dead_code(program)


def _op(build: Builder, name: str, *arguments: Any) -> Value:
    return build.op(f"quantized_decomposed::{name}", *arguments)


def _signed(unsigned: Any, dtype: Any) -> Any:
    return unsigned - _UNSIGNED_OFFSET if dtype in (torch.quint8, Constant(torch.quint8).data) else unsigned


def _stored(weight: Tensor) -> tuple[Any, ...]:
    """The op that dequantizes a weight, and its arguments."""
    qvalues = _signed(weight.int_repr().short(), weight.dtype).to(torch.int8)
    if weight.qscheme() == torch.per_tensor_affine:
        return (
            "dequantize_per_tensor",
            qvalues,
            weight.q_scale(),
            _signed(weight.q_zero_point(), weight.dtype),
            *_INT8,
        )
    qparams = weight.q_per_channel_scales().float(), _signed(weight.q_per_channel_zero_points(), weight.dtype)
    return "dequantize_per_channel", qvalues, *qparams, weight.q_per_channel_axis(), *_INT8


def _static_round_trip(quantize: Node, build: Builder) -> Value:
    x, scale, zero_point, *axis, dtype = quantize.inputs
    grain = quantize.kind.removeprefix("aten::quantize_")
    qparams = scale, _signed(constant(zero_point), constant(dtype)), *axis, *_INT8
    return _op(
        build, f"dequantize_{grain}", _op(Builder(quantize), f"quantize_{grain}", x, *qparams), *qparams
    )


def dynamic_round_trip(build: Builder, x: Value, range_: Range, quant_max: int) -> Value:
    if range_ is Range.TENSOR:
        limits = -(quant_max + 1) // 2, quant_max // 2
        eps = torch.finfo(torch.float32).eps
        chosen = build.invoke("quantized_decomposed::choose_qparams.tensor", x, *limits, eps, torch.int8)
        qparams = *chosen.outputs, *limits, torch.int8
        return _op(
            build,
            "dequantize_per_tensor.tensor",
            _op(build, "quantize_per_tensor.tensor", x, *qparams),
            *qparams,
        )
    chosen = build.invoke("quantized_decomposed::choose_qparams_per_token_asymmetric", x, torch.int8)
    qvalues = _op(build, "quantize_per_token", x, *chosen.outputs, *_INT8)
    return _op(build, "dequantize_per_token", qvalues, *chosen.outputs, *_INT8, torch.float32)
