"""The cases of an op that no target can quantize. Each function gives a node's reason, or None."""

import torch

from ..ir import Constant, Node
from . import geometry


def constant_settings(node: Node) -> str | None:
    if all(isinstance(value, Constant) for value in node.inputs[1:]):
        return None
    return "its settings or parameters are computed at run time"


def linear(node: Node) -> str | None:
    if problem := constant_settings(node):
        return problem
    return None if node.const("weight").dim() == 2 else "its weight is a vector"


def convolution(node: Node) -> str | None:
    if problem := constant_settings(node):
        return problem
    rank = geometry.spatial_axes(node) + 2
    return None if node.const("weight").dim() == rank else "its weight has the wrong rank"


def add(node: Node) -> str | None:
    if node.const("alpha") != 1:
        return "it has a multiplier other than 1"
    return scalar(node) if node.overload == "Scalar" else None


def scalar(node: Node) -> str | None:
    number = node.const("other")
    is_real = isinstance(number, int | float) and abs(number) < 2**24
    return None if is_real else "its number is not a constant of moderate size"


def batch_norm(node: Node) -> str | None:
    if node.const("training") is not False or node.const("running_mean") is None:
        return "it uses the statistics of each batch"
    return constant_settings(node)


def instance_norm(node: Node) -> str | None:
    uses_own = node.const("use_input_stats") is True and node.const("running_mean") is None
    return constant_settings(node) if uses_own else "it keeps running statistics"


def mean(node: Node) -> str | None:
    return None if node.const("dtype") is None else "it changes the dtype"


def pad(node: Node) -> str | None:
    fills_zero = node.const("mode") == "constant" and node.const("value") in (None, 0)
    return None if fills_zero else "only padding with zeros has an 8-bit kernel"


def recurrent(node: Node) -> str | None:
    if any(node.const(name) is ... for name in ("has_biases", "num_layers", "bidirectional", "train")):
        return "its settings are computed at run time"
    if node.const("params") is ...:
        return "its weights change at run time"
    if node.const("train") and node.const("dropout") != 0:
        return "it applies dropout"
    layers = node.const("num_layers") * (2 if node.const("bidirectional") else 1)
    if sum(tensor.dim() == 2 for tensor in node.const("params")) != 2 * layers:
        return "torch has no 8-bit LSTM with projections"
    return _float32(node.const("params")[0])


def cell(node: Node) -> str | None:
    if node.const("b_ih") is ... or node.const("b_hh") is ...:
        return "its biases are computed at run time"
    return _float32(node.const("w_ih"))


def _float32(weight: torch.Tensor) -> str | None:
    return None if weight.dtype == torch.float32 else "8-bit recurrent kernels take only float32"


def embedding_bag(node: Node) -> str | None:
    if any(value.users for value in node.outputs[1:]):
        return "its bag sizes or indices are used too"
    if node.const("mode") not in (0, 1):
        return "8-bit bags can only sum or average"
    if node.has_arg("padding_idx") and node.const("padding_idx") is ...:
        return "its padding index is computed at run time"
    return None
