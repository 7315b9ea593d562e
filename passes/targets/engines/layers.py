"""Linear and recurrent layers."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from ...backend import input_checks
from ...backend.match import Match
from ...backend.per_row import Rows, epilogue, scaled, unless_one_row
from ...backend.recurrent import biases_of
from ...backend.target import Kernel, Trap
from ...bridge import holders
from ...ir import Constant, Value, signatures, types
from ...ops.inference import Features
from ...quant.precision import Scheme
from ...quant.weights import QuantizedWeight, Weight
from . import recurrent_rows

# Torch starts with this engine on Arm, where its dynamic kernels misapply a scale per channel once the
# number of rows changes.
ONEDNN_ON_ARM = "onednn on Arm"


def kernels(name: str, engines: frozenset[str]) -> dict[tuple[str, Scheme], Kernel]:
    # Under x86 every linear layer goes to fbgemm.
    linear_engines = frozenset({"fbgemm"}) if name == "x86" else engines
    no_half = (
        [] if linear_engines == {"fbgemm"} else [Trap("only fbgemm has float16 weights", lambda op: True)]
    )
    recurrent, cell = partial(_recurrent, linear_engines), partial(_cell, linear_engines)
    scales = ONEDNN_ON_ARM not in engines
    return {
        ("linear", Scheme.STATIC): Kernel("quantized::linear", partial(_linear, linear_engines)),
        ("linear", Scheme.DYNAMIC): Kernel(
            "quantized::linear_dynamic", partial(_dynamic_linear, linear_engines)
        ),
        ("linear", Scheme.FLOAT16): Kernel("quantized::linear_dynamic_fp16", _half_linear, no_half),
        ("recurrent", Scheme.DYNAMIC): Kernel("aten::quantized_{lstm,gru}", recurrent, channel_scales=scales),
        ("recurrent", Scheme.FLOAT16): Kernel("aten::quantized_{lstm,gru}", recurrent, no_half),
        ("recurrent_cell", Scheme.DYNAMIC): Kernel(
            "quantized::quantized_*_cell_dynamic", cell, channel_scales=scales
        ),
        ("recurrent_cell", Scheme.FLOAT16): Kernel("quantized::quantized_*_cell_dynamic", cell, no_half),
    }


def relu_suffix(match: Match) -> str:
    return "_relu" if match.tail else ""


def private_to(match: Match, engines: frozenset[str]) -> Hashable:
    """The state that a packed weight keeps from its first use: qnnpack's qparams, or oneDNN's fused op.

    Every target allows for oneDNN, as that costs two packs at most.
    """
    qparams = ([x.qparams for x in match.inputs], match.output) if "qnnpack" in engines else None
    return repr(qparams), relu_suffix(match), bool(match.inputs)


def pack(match: Match, engines: frozenset[str], op: str, *settings: object) -> Value:
    """The layer's weight and bias, as the prepack ``op`` packs them."""
    weight = match.packer.tensor(match.weights[0], "as_qint8")
    owner = private_to(match, engines)
    return match.packer.pack(match.build, op, weight, match.bias, *settings, private_to=owner)


def _check_width(match: Match, engines: frozenset[str], x: Value) -> None:
    """Refuse a wrong width. qnnpack packs its weight by its first input's, and checks no other."""
    width = match.weights[0].shape[1]
    if "qnnpack" in engines and match.features != Features(width):
        match.build.inline(input_checks.check_features, x, -1, width)


def _on_rows(match: Match, engines: frozenset[str], x: Value, op: str, *arguments: object) -> Value:
    _check_width(match, engines, x)
    return _on_any_rank(match, engines, x, op, *arguments)


def _on_any_rank(match: Match, engines: frozenset[str], x: Value, op: str, *arguments: object) -> Value:
    """The kernel's result for an input of any rank, though it needs two dimensions or more."""

    def kernel(matrix: Value) -> Value:
        y = match.build.op(op, matrix, *arguments)
        return match.build.inline(_with_axes_of, y, matrix) if "onednn" in engines and match.rank != 2 else y

    return match.batched(2, kernel, x)


def _with_axes_of(y: Tensor, x: Tensor) -> Tensor:
    """The result with the input's leading axes, which oneDNN flattens if the input is empty."""
    return y if y.dim() == x.dim() else y.view(list(x.size())[:-1] + [y.size(-1)])


def _linear(engines: frozenset[str], match: Match) -> Value:
    packed = pack(match, engines, "quantized::linear_prepack")
    op = f"quantized::linear{relu_suffix(match)}"
    return _on_rows(match, engines, match.x, op, packed, *match.output_args)


def _dynamic_linear(engines: frozenset[str], match: Match) -> Value:
    x, weight, request = match.node.inputs[0], match.weight(QuantizedWeight), match.request
    # Where the kernel would misapply per-channel scales, they are applied to its result.
    scales = weight.scale if ONEDNN_ON_ARM in engines and weight.axis is not None else None
    if scales is None and not request.precision.is_per_row:
        packed = pack(match, engines, "quantized::linear_prepack")
        op = f"quantized::linear{relu_suffix(match)}_dynamic"
        return _on_rows(match, engines, x, op, packed, request.reduce_range)
    qweight = match.packer.tensor(weight, "as_qint8" if scales is None else "as_unscaled_qint8")
    if not request.precision.is_per_row:
        packed = match.packer.pack(match.build, "quantized::linear_prepack", qweight, None)
        y = _on_rows(match, engines, x, "quantized::linear_dynamic", packed, request.reduce_range)
        return epilogue(match, scaled(match.build, y, scales))
    # Dividing by the rows' ranges would make floats of integers.
    input_checks.require_float32(match.build, x)
    _check_width(match, engines, x)
    packed = match.packer.pack(match.build, "quantized::linear_prepack", qweight, None, private_to="per row")

    def many_rows(match: Match) -> Value:
        rows = Rows.of(match.build, x, request.precision.is_rotated)
        y = _on_any_rank(match, engines, rows.normalized(match.build), "quantized::linear_dynamic", packed)
        return rows.restore(match, scaled(match.build, y, scales))

    return unless_one_row(match, many_rows, packed, scales)


def _half_linear(match: Match) -> Value:
    weight = match.packer.tensor(match.weights[0], "dequantize")
    return half_linear(
        match, match.packer.pack(match.build, "quantized::linear_prepack_fp16", weight, match.bias)
    )


def half_linear(match: Match, packed: Value) -> Value:
    op = f"quantized::linear{relu_suffix(match)}_dynamic_fp16"
    return _on_rows(match, frozenset({"fbgemm"}), match.node.inputs[0], op, packed)


def _prepack_op(match: Match, weight: Weight) -> tuple[str, torch.Tensor]:
    if match.request.scheme is Scheme.FLOAT16:
        return "quantized::linear_prepack_fp16", match.packer.tensor(weight, "dequantize")
    return "quantized::linear_prepack", match.packer.tensor(weight, "as_qint8")


def _biases(match: Match) -> list[Tensor]:
    """A recurrent layer's bias for each weight. The kernels need one."""
    pairs = zip(match.weights, biases_of(match), strict=True)
    return [torch.zeros(weight.shape[0]) if bias is None else bias for weight, bias in pairs]


def _is_per_row(match: Match) -> bool:
    """Whether a recurrent layer has a range for each row. A qconfig asks for torch's own kernel."""
    return match.request.scheme is Scheme.DYNAMIC and not match.request.from_qconfig


def _recurrent(engines: frozenset[str], match: Match) -> list[Value]:
    if _is_per_row(match):
        return recurrent_rows.stack(match)
    node, weights = match.node, match.weights
    biases = [bias.detach().clone() for bias in _biases(match)]
    cells = [
        match.packer.once(
            tuple(weights[i : i + 2]), partial(_cell_params, match, weights[i : i + 2], biases[i : i + 2])
        )
        for i in range(0, len(weights), 2)
    ]
    name = f"aten::quantized_{node.kind.removeprefix('aten::')}.{node.overload}"
    signature = signatures.find(name)
    assert signature is not None and node.signature is not None
    cell_type = signature.arguments[signature.positions["params"]].type.getElementType()
    arguments = dict(zip(node.signature.positions, node.inputs, strict=True))
    arguments["params"] = match.build.node(
        "prim::ListConstruct", [Constant(cell, cell_type) for cell in cells], [types.list_of(cell_type)]
    ).output
    arguments["has_biases"] = Constant(True)
    dynamic = {"dtype": torch.qint8, "use_dynamic": True} if node.kind == "aten::lstm" else {}
    _check_recurrent_widths(match, engines)

    build = match.build
    if "onednn" not in engines or node.overload != "input":
        return build.invoke(name, **arguments, **dynamic).outputs
    # oneDNN fails on an empty batch, so that runs as a batch of one.
    x, state, axis = node.inputs[0], node.arg("hx"), build.inline(_batch_axis, node.arg("batch_first"))
    arguments["input"] = build.inline(_never_empty, x, axis)
    arguments["hx"] = (
        build.inline(_never_empty, state, 1) if state.is_tensor else build.inline(_none_empty, state)
    )
    y, *states = build.invoke(name, **arguments, **dynamic).outputs
    size = build.op("aten::size.int", x, axis)
    return [build.op("aten::narrow", t, at, 0, size) for t, at in [(y, axis), *((s, 1) for s in states)]]


def _check_recurrent_widths(match: Match, engines: frozenset[str]) -> None:
    """Check the input and the hidden state, each of which goes to a linear kernel."""
    _check_width(match, engines, match.node.inputs[0])
    if "qnnpack" in engines:
        state = match.node.arg("hx")
        hidden = state if state.is_tensor else match.build.inline(_hidden, state)
        match.build.inline(input_checks.check_features, hidden, -1, match.weights[1].shape[1])


def _hidden(states: list[Tensor]) -> Tensor:
    return states[0]


def _batch_axis(batch_first: bool) -> int:
    return 0 if batch_first else 1


def _never_empty(x: Tensor, axis: int) -> Tensor:
    return x if x.size(axis) else x.sum(axis, keepdim=True)


def _none_empty(states: list[Tensor]) -> list[Tensor]:
    return [_never_empty(state, 1) for state in states]


def _cell_params(match: Match, weights: list[Weight], biases: list[torch.Tensor]) -> object:
    packs = []
    for weight, bias in zip(weights, biases, strict=True):
        op, tensor = _prepack_op(match, weight)
        packs.append(holders.prepack(op, [tensor, bias]))
    if match.request.scheme is Scheme.FLOAT16:
        return torch.ops.quantized.make_quantized_cell_params_fp16(*packs)
    return torch.ops.quantized.make_quantized_cell_params_dynamic(*packs, *biases, match.request.reduce_range)


def _cell(engines: frozenset[str], match: Match) -> list[Value]:
    if _is_per_row(match):
        return recurrent_rows.cell(match)
    node = match.node
    _check_recurrent_widths(match, engines)
    biases = _biases(match)
    layers = zip(match.weights, biases, strict=True)
    packs = [match.packer.pack(match.build, *_prepack_op(match, weight), bias) for weight, bias in layers]
    op = f"quantized::quantized_{node.kind.removeprefix('aten::')}_dynamic"
    return match.build.invoke(op, *node.inputs[:2], *packs, *biases).outputs
