"""Keeps ONNX Runtime from running an integer GEMM that saturates on a CPU without VNNI.

Running the file would show that only on such a CPU, so the check reads the runtime's optimized graph.
"""

from typing import Any

import torch

from ..passes.errors import VerificationError
from ..passes.export.saturation import can_saturate
from .onnx_conversion import scopes

# Which input of each integer kernel is its weight.
_WEIGHT_INPUT = {
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3),
    **dict.fromkeys(["ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"], 1),
}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The runtime may remove these, or move a DequantizeLinear past them.
_TRANSPARENT = (
    "Cast Clip Expand Flatten Identity MaxPool Pad Relu Reshape Slice Squeeze Transpose Unsqueeze".split()
)


def keep_float_layers(onnx: Any, graph: Any) -> None:
    """Put a copy between a DequantizeLinear and a float layer.

    ONNX Runtime would otherwise quantize the layer's weights itself, to the full 8-bit range.
    """
    producers, stored = _producers(graph), _initializers(graph)
    for scope in scopes(graph):
        for index, node in reversed(list(enumerate(scope.node))):
            if node.op_type not in _LAYERS:
                continue
            x, weight = (_source(name, producers) for name in node.input[:2])
            has_float_weight = weight in stored or _kind(weight, producers) == "Constant"
            if has_float_weight and _kind(x, producers) == "DequantizeLinear":
                copy = onnx.helper.make_node("Sum", node.input[:1], [f"{node.output[0]}/float_input"])
                node.input[0] = copy.output[0]
                scope.node.insert(index, copy)


def check_saturation(onnx: Any, optimized: Any) -> None:
    producers, stored = _producers(optimized), _initializers(optimized)
    for node in (node for scope in scopes(optimized) for node in scope.node):
        index = _WEIGHT_INPUT.get(node.op_type)
        if index is None or (weight := stored.get(node.input[index])) is None:
            continue
        # A Clip leaves 7 bits, with which no weight saturates.
        if weight.data_type != onnx.TensorProto.INT8 or _kind(node.input[0], producers) == "Clip":
            continue
        int_repr = torch.tensor(onnx.numpy_helper.to_array(weight))
        has_outputs_first = "Conv" in node.op_type or any(a.name == "transB" and a.i for a in node.attribute)
        if can_saturate(int_repr if has_outputs_first else int_repr.movedim(-1, 0)):
            raise VerificationError(
                f"ONNX Runtime would run {node.name} as a {node.op_type} that saturates on a CPU without "
                "VNNI, so nothing was written."
            )


def _producers(graph: Any) -> dict[str, Any]:
    return {name: node for scope in scopes(graph) for node in scope.node for name in node.output}


def _initializers(graph: Any) -> dict[str, Any]:
    return {tensor.name: tensor for scope in scopes(graph) for tensor in scope.initializer}


def _kind(name: str, producers: dict[str, Any]) -> str | None:
    return producers[name].op_type if name in producers else None


def _source(name: str, producers: dict[str, Any]) -> str:
    while _kind(name, producers) in _TRANSPARENT:
        name = producers[name].input[0]
    return name
