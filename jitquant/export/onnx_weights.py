"""Puts 8-bit weights into an ONNX graph.

Torch's exporter folds constants, so it emits the weights as floats. Each is recognized by its values, and
replaced with integers and a DequantizeLinear.
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .onnx_conversion import scopes


class _Stored(NamedTuple):
    int_repr: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int


def store_as_integers(onnx: Any, graph: Any, weights: Iterable[torch.Tensor]) -> None:
    known = dict(form for weight in weights for form in _forms(weight))
    for scope in list(scopes(graph)):
        _store(onnx, scope, known)


def _forms(weight: torch.Tensor) -> Iterator[tuple[Hashable, _Stored]]:
    """The weight as it is and, as MatMul takes a matrix, transposed."""
    int_repr, values = weight.int_repr().numpy(), weight.dequantize().numpy()
    if weight.qscheme() == torch.per_tensor_affine:
        scale, zero_point, axis = np.array(weight.q_scale()), np.array(weight.q_zero_point()), 0
    else:
        scale, zero_point = weight.q_per_channel_scales().numpy(), weight.q_per_channel_zero_points().numpy()
        axis = weight.q_per_channel_axis()
    qparams = scale.astype(np.float32), zero_point.astype(int_repr.dtype)
    yield _key(values), _Stored(int_repr, *qparams, axis)
    if values.ndim == 2:
        yield _key(values.T), _Stored(int_repr.T, *qparams, 1 - axis)


def _key(values: np.ndarray) -> Hashable:
    return values.shape, hashlib.sha256(values.tobytes()).digest()


def _store(onnx: Any, graph: Any, known: dict[Hashable, _Stored]) -> None:
    constants = [(tensor.name, tensor, graph.initializer, tensor) for tensor in graph.initializer]
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants.append((node.output[0], node.attribute[0].t, graph.node, node))
    # Layers that share a weight share its integers.
    parts: dict[Hashable, list[str]] = {}
    for name, tensor, container, entry in constants:
        key = _key(onnx.numpy_helper.to_array(tensor))
        if (stored := known.get(key)) is None:
            continue
        container.remove(entry)
        if key not in parts:
            parts[key] = [f"{name}_{part}" for part in ("levels", "scale", "zero_point")]
            graph.initializer.extend(map(onnx.numpy_helper.from_array, stored[:3], parts[key]))
        graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", parts[key], [name], axis=stored.axis))
