"""Speeds up a program that runs only to be calibrated, by giving its large linear layers to oneDNN.

Torch gives a float32 GEMM to MKL, which on AMD's CPUs runs at half of oneDNN's speed. The results differ
only by the order of their sums, as they do between thread counts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import Builder, constant
from ..program import Program

# With a smaller weight, setting up a kernel for each new shape takes longer than it saves.
_MIN_WEIGHT_ELEMENTS = 2**16


def use_onednn_linears(program: Program) -> None:
    if not (torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()):
        return
    for node in program.walk():
        if node.kind == "aten::linear" and not node.overload:
            weight, bias = constant(node.arg("weight"), None), constant(node.arg("bias"), node)
            if _is_plain(weight, 2) and (bias is None or (_is_plain(bias, 1) and len(bias) == len(weight))):
                if weight.numel() >= _MIN_WEIGHT_ELEMENTS:
                    node.replace_with(Builder(node).inline(_linear, *node.inputs))


def _is_plain(x: object, rank: int) -> bool:
    if not isinstance(x, Tensor) or x.layout is not torch.strided:
        return False
    return x.is_contiguous() and x.dim() == rank and x.dtype is torch.float32


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_plain = x.dtype == weight.dtype and not (x.is_nested or x.is_sparse or x.requires_grad)
    # Torch's own op words the error for a wrong size.
    if is_plain and x.dim() > 1 and x.size(-1) == weight.size(1) and x.numel() >= 16 * weight.size(1):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return result
    return F.linear(x, weight, bias)
